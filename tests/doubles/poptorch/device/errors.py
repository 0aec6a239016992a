"""PopTorch's exceptions. They are not RuntimeErrors, and only their text tells causes apart."""


class Error(Exception):
    def __init__(self, message, python=False):
        self.type = "poptorch_py_error" if python else "poptorch_cpp_error"
        self.message, self.location = message, ""
        super().__init__(f"'{self.type}': {message}")


class RecoverableError(Error):
    pass


class UnrecoverableError(Error):
    pass
