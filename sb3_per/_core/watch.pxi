# Notices changes to objects and to arguments, in a fraction of the time that Python takes to compare them.
# Needs: nothing.

cdef extern from "Python.h":
    ctypedef struct VersionedType "PyTypeObject":
        unsigned int tp_version_tag
    Py_ssize_t PyDict_Size(object mapping)
    int PyDict_Next(object mapping, Py_ssize_t* place, PyObject** key, PyObject** value)


cdef inline unsigned int version_of(object cls) noexcept:
    """Python sets it to 0 when the class or a base changes, and to a new number at the next lookup."""
    return (<VersionedType*>cls).tp_version_tag


@cython.final
cdef class Watch:
    """Tells whether dicts still hold the same objects, classes the same members, and probes give equal answers.

    Each of ``instances`` must also keep its class.
    """

    cdef list dicts, entries, instances, classes, probes

    def __cinit__(self, dicts, instances, classes, probes):
        self.instances = [(instance, type(instance)) for instance in instances]
        self.dicts = []
        self.entries = []
        for mapping in dicts:
            items = dict.items(mapping)
            self.dicts.append((mapping, len(items)))
            for key, value in items:
                self.entries += key, value
        self.classes = []
        for cls in classes:
            if not isinstance(cls, type):
                raise TypeError(f"{cls!r} is no class")
            getattr(cls, "__init__")  # gives it a version
            self.classes.append((cls, version_of(cls)))
        self.probes = [(probe, probe()) for probe in probes]

    def is_unchanged(self):
        cdef Py_ssize_t place, size, seen = 0
        cdef unsigned int version
        cdef PyObject* key
        cdef PyObject* value
        cdef PyObject** entries = PySequence_Fast_ITEMS(self.entries)
        for mapping, size in self.dicts:
            if PyDict_Size(mapping) != size:
                return False
            place = 0
            while size and PyDict_Next(mapping, &place, &key, &value):
                if key != entries[seen] or value != entries[seen + 1]:
                    return False
                seen += 2
        for instance, cls in self.instances:
            if type(instance) is not cls:
                return False
        for cls, version in self.classes:
            if version == 0 or version_of(cls) != version:
                return False
        for probe, answer in self.probes:
            if probe() != answer:
                return False
        return True


def form_of(nested, tensor_type, list leaves not None):
    """The keys, numbers, shapes and dtypes in nested containers. Their arrays and tensors go to ``leaves``."""
    if not isinstance(tensor_type, type):
        raise TypeError(f"{tensor_type!r} is no class")
    cdef list form = []
    describe(nested, tensor_type, leaves, form, 0)
    return tuple(form)


cdef int describe(nested, tensor_type, list leaves, list form, int depth) except -1:
    if depth > 100:
        raise RecursionError("a batch holds itself")
    if isinstance(nested, (tuple, list)):
        for part in nested:
            describe(part, tensor_type, leaves, form, depth + 1)
    elif isinstance(nested, dict):
        for key, part in nested.items():
            form.append(key)
            describe(part, tensor_type, leaves, form, depth + 1)
    elif PyObject_TypeCheck(nested, <PyTypeObject*>tensor_type) or type(nested) is np.ndarray:
        leaves.append(nested)
        form.append(nested.shape)
        form.append(nested.dtype)
        form.append(type(nested) is tensor_type and nested.requires_grad)
    elif isinstance(nested, (int, float, np.generic)):
        form.append(nested)
    else:
        form.append(None)
    return 0
