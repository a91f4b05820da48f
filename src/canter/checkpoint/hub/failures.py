"""The hub client's many errors, each as one sentence that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from canter.checkpoint.files import printable
from canter.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError


@contextmanager
def explained(repository: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    # The base error of whichever HTTP client this version of huggingface_hub is built on.
    transport_error: type[Exception] = errors.HfHubHTTPError.__bases__[0]
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{repository} is gated: accept its terms at {constants.ENDPOINT}/{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repository} is not a file or folder, and the hub has no such model: check the spelling, "
            "or set HF_TOKEN if it is private"
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(repository, error) from error
    except (errors.LocalEntryNotFoundError, ConnectionError, transport_error) as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):  # the client reports a refused file as a lost connection
            raise _refusal(repository, error.__cause__) from error
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else error
        raise ModelError(f"cannot reach the hub, and {repository} is not in the cache: {reason}") from error
    except (OSError, RuntimeError) as error:  # the second is how Xet, the usual transport, reports a broken transfer
        raise ModelError(f"cannot download {repository} to {constants.HF_HUB_CACHE}: {error}") from error


def _refusal(repository: str, error: "HfHubHTTPError") -> ModelError:
    status = error.response.status_code
    reason = printable(" ".join((error.server_message or error.response.reason_phrase).split())[:500])
    message = f"the hub answered {status} ({reason}) when asked for {repository}"
    if status in (401, 403, 404):
        return ModelError(f"{message}: check the spelling, and what HF_TOKEN may read")
    if status == 429:
        return ModelError(f"{message}: wait, or set HF_TOKEN for a higher limit")
    return ModelError(f"{message}: try again later" if status >= 500 else message)
