"""Calling compiled code from a graph without compiling it again."""

from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic


def by_address(function: Any) -> Any:
    """A ``numba.njit`` function for other kernels to call, with its arguments in one tuple.

    numba copies a callee into its caller and optimises both afresh. PyTensor and nutpie nest a
    kernel four deep, so for a large one that takes seconds. This calls the machine code where it
    is, as numba does for functions that are passed as values. The caller must not be cached.
    """

    @intrinsic
    def call(typing_context: Any, arguments: Any) -> Any:
        types = tuple(arguments)
        function.compile(types)
        compiled = function.overloads[types]
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        returned = compiled.signature.return_type

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convention = context.call_conv
            kind = convention.get_function_type(returned, types).as_pointer()
            callee = builder.inttoptr(context.get_constant(numba.uintp, address), kind)
            parts = cgutils.unpack_tuple(builder, values[0], len(types))
            status, result = convention.call_function(builder, callee, returned, types, parts)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return returned(arguments), emit

    return call
