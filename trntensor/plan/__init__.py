"""Planning: pure functions from shapes and options to frozen values. Imports neither torch nor NKI."""
