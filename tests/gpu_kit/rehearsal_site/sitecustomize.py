"""Every Python process of a rehearsal imports this at its start, since workers and their ranks interpret Triton too."""

import os

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    own = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        """The GPU host's Triton 3.6 takes a loop's bound as `int` of a vector, which its numpy refuses."""
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
