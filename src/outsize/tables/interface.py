"""What Outsize's other packages may import of `tables`, besides its public classes.

They reach a table's rows through `store_of(weight)`, and never ask which class of store it is.
"""

from outsize.tables.access import end_step, load_table, places_of
from outsize.tables.bundled import Earlier, TableFiles, TableTensors, open_table, read_table
from outsize.tables.export import as_packed, exportable, made_whole, on_first_worker
from outsize.tables.journal import Journal
from outsize.tables.packing import TableDtype, check_table_dtype
from outsize.tables.parameter import claim, is_handle, is_table, parameter, store_of
from outsize.tables.placement import Placement
from outsize.tables.publishing import Changes, PublishedFiles, changes_of
from outsize.tables.rows import Initial, Rows, readable
from outsize.tables.saved import KEY, WEIGHT, Saved, SavedRows, Shape
from outsize.tables.sharded.access import check_can_stay_equal, take_rows_from_first
from outsize.tables.sharded.gradients import average, enrol
from outsize.tables.state_dict import BESIDE_WEIGHT, with_weights
from outsize.tables.step.gradient import RowGradient, pieces_of
from outsize.tables.step.operator import look_up, lookups_in
from outsize.tables.step.update import Change, Numbers, Piece, update
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.cache import SLOT_BYTES
from outsize.tables.stores.disk.manifest import inspect_table, is_table_folder
from outsize.tables.stores.disk.partners import choose_partners
from outsize.tables.stores.disk.store import follow_snapshot, note_loaded_with
from outsize.tables.stores.read_only import is_stand_in, parts_of, verifier_of, verify_blocks_on_use
from outsize.tables.stores.state import RowState, Slot, StateColumn, StateMemory
from outsize.tables.table import Table, is_recorded
from outsize.tables.usage import USED

__all__ = [  # noqa: RUF022
    # Any table's rows
    "Initial", "Placement", "Rows", "Store", "Table", "is_handle", "is_recorded",
    "is_table", "parameter", "places_of", "store_of",
    # Optimizers
    "Change", "Numbers", "Piece", "RowGradient", "RowState", "Slot", "choose_partners", "claim",
    "end_step", "pieces_of", "update",
    # Workers
    "average", "check_can_stay_equal", "enrol", "take_rows_from_first",
    # Saved rows
    "BESIDE_WEIGHT", "USED", "with_weights",
    "KEY", "SLOT_BYTES", "Saved", "SavedRows", "Shape", "StateColumn", "StateMemory", "WEIGHT",
    "follow_snapshot", "inspect_table", "is_table_folder", "load_table", "note_loaded_with",
    # Writing a bundle
    "Earlier", "TableDtype", "TableFiles", "TableTensors", "as_packed", "check_table_dtype",
    "exportable", "made_whole", "on_first_worker",
    # Publishing
    "Changes", "Journal", "PublishedFiles", "changes_of",
    # Running a bundle
    "is_stand_in", "look_up", "open_table", "read_table", "verifier_of",
    "lookups_in", "readable", "parts_of", "verify_blocks_on_use",
]  # fmt: skip
