"""Any file or folder that only the user's `model.convert` can read."""

import os

from ckpteval.core.paths import isdir
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.naming import is_step_folder

UNKNOWN = "unknown"


class Unknown(Layout):
    """It recognises nothing, so only a source with a converter has such checkpoints."""

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        if not candidate.files:
            raise Incomplete("it has no files")
        is_saved_once = is_step_folder(os.path.basename(candidate.named_by))
        may_link = is_saved_once and isdir(candidate.named_by)
        return Contents(weights=sorted(candidate.files), proved=False, may_link=may_link)
