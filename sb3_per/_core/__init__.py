"""The compiled core: it holds the data and knows neither torch nor SB3."""
