# Tells whether a function is running, in a fraction of the time that Python takes to look.
# Needs: nothing.

cdef extern from "frameobject.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject:
        PyObject* co_name
    PyFrameObject* PyEval_GetFrame()
    PyFrameObject* PyFrame_GetBack(PyFrameObject* frame)
    PyCodeObject* PyFrame_GetCode(PyFrameObject* frame)


def is_running(str name not None):
    """Whether this thread's call stack holds a function of this name."""
    cdef PyFrameObject* frame = PyEval_GetFrame()
    cdef PyCodeObject* code
    while frame != NULL:
        # The stack keeps each frame and its code alive, so the new references can go at once.
        code = PyFrame_GetCode(frame)
        Py_XDECREF(<PyObject*>code)
        if <str>code.co_name == name:
            return True
        frame = PyFrame_GetBack(frame)
        Py_XDECREF(<PyObject*>frame)
    return False
