"""Names that other files still import from here."""

from float_array.storage.local_store import LocalStore
from float_array.storage.remote.object_store import BucketStore
from float_array.storage.store import Committer as Committer

_COMMITTERS = [LocalStore, BucketStore]
