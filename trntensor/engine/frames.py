"""The records that Python writes and kernels read. Every field is one 64-bit word, and sizes are in bytes.

Tensors are numbered: A, B, the epilogue's outputs, its inputs, and last the mirrored product or the positions
in a triangle. A group of loops is a count, and then for each loop, innermost first, its extent and a stride
for each tensor. A group's indices are numbered together, and kernels turn a range of them into a table of
offsets. A period is a count of consecutive indices over which some tensor's offsets keep one step.
"""

from typing import Generic, NamedTuple, TypeVar

Word = TypeVar("Word")  # an int in Python, and a generated value in a kernel

A, B, C = range(3)
LINE_BYTES = 64
MAX_LOOPS = 64  # in a group; each has an extent of 2 or more
TABLE_PADDING = 24  # entries after a table's end, which repeat its last one
TABLE_HEADER = 2  # entries before its start: the range that it holds

# How a tensor is walked along the lanes of a vector.
CONTIGUOUS, BROADCAST, SCATTERED = range(3)


class Call(NamedTuple, Generic[Word]):
    """One launch, which all its threads read."""

    next_share: Word
    next_thread: Word
    stopped: Word  # by an exception from a signal handler, which the next three hold
    error_type: Word
    error_value: Word
    error_traceback: Word
    shares: Word
    share_count: Word
    arguments: Word  # for each job, its tensors' addresses, then alpha, beta and other numbers as doubles
    scratch: Word
    scratch_bytes: Word  # for each thread
    threads: Word  # for which there is scratch
    python: Word  # a `Python`
    main_thread: Word


class Python(NamedTuple, Generic[Word]):
    """Functions of the interpreter, by which the main thread runs signal handlers during a launch."""

    PyThread_get_thread_ident: Word
    PyGILState_Ensure: Word
    PyGILState_Release: Word
    PyErr_CheckSignals: Word
    PyErr_Fetch: Word


class Share(NamedTuple, Generic[Word]):
    """A box of one job's indices. Whichever thread takes it, its arithmetic is the same."""

    job: Word
    arguments: Word  # an offset into the call's
    slot: Word  # which copy of the sums it adds to
    batch_start: Word
    batch_stop: Word
    m_start: Word
    m_stop: Word
    n_start: Word
    n_stop: Word
    k_start: Word
    k_stop: Word


class Job(NamedTuple, Generic[Word]):
    """One product. Its arrays follow it, and are given as offsets from its start."""

    driver: Word  # runs a share
    offsets: Word  # fills a table
    finish: Word  # the epilogue, or 0 if the micro-kernel writes the result itself
    tensors: Word
    walks: Word  # for each tensor, how the epilogue walks it
    slot_bytes: Word  # for each tensor, the distance between copies of its sums
    batch_loops: Word
    m_loops: Word
    n_loops: Word
    k_loops: Word
    # The most indices in a table.
    batch_chunk: Word
    m_chunk: Word
    n_chunk: Word
    k_chunk: Word
    # Offsets into a thread's scratch, and the size of each tensor's table there.
    batch_tables: Word
    m_tables: Word
    n_tables: Word
    k_tables: Word
    batch_table_bytes: Word
    m_table_bytes: Word
    n_table_bytes: Word
    k_table_bytes: Word
    bases: Word  # each tensor's address at this batch index
    block: Word  # the product, where an epilogue reads it
    block_row_bytes: Word
    c_period: Word  # along n, of the result and of all that the epilogue walks


class Gemm(NamedTuple, Generic[Word]):
    """Follows the job of a packed product."""

    pack_a: Word  # 0 if A is read in place
    pack_b: Word
    a_period: Word  # how many indices are contiguous in A along m, and then along k
    a_k_period: Word
    b_period: Word
    b_k_period: Word
    twist: Word  # the distance along n between neighbours in B, if it is whole vectors and not 1
    triangle_step: Word
    a_row_step: Word  # between most rows of A, for prefetching
    rows_ahead: Word  # how far ahead that is done
    a_chunk_step: Word  # between most chunks along k, which is what the last rows prefetch
    b_column_step: Word  # between most columns of B
    columns_ahead: Word  # to the next block of B, if the last rows of tiles prefetch it
    # If B is a stack of triangles, the tiles of one prefetch the next: how far on it lies, the bytes of it
    # that stand for a column, and those that stand for a step of the micro-kernel.
    triangle_ahead: Word
    triangle_column_bytes: Word
    triangle_term_bytes: Word
    # Offsets into scratch.
    packed_a: Word
    packed_b: Word
    steps: Word  # the micro-kernel's table along k, and another that prefetches B
    whole_vectors: Word  # for each vector of columns, whether it is contiguous in the result
    # The indices that are finished together.
    m_block: Word
    n_block: Word
    k_block: Word
    keeps_block: Word  # whether `block` has all of their rows, and not only one tile's
    mirrored: Word
    upper: Word  # whether tiles below the diagonal are skipped


class Stream(NamedTuple, Generic[Word]):
    """Follows the job of an unpacked product. Its n loops are all the result's, and m is an inner sum."""

    kernel: Word
    along_sum: Word  # whether vectors lie along m, and not along n
    a_walk: Word
    b_walk: Word
    a_step: Word  # along m
    b_step: Word
    period: Word  # along n, of both walks
    k_step: Word  # terms that are added in registers
    a_ahead: Word  # how far on to prefetch
    b_ahead: Word
    # If n is a long loop around short ones, their size: one set of tables then serves every chunk.
    # Each tensor's stride along the long loop follows this record.
    repeat: Word
