"""All the limits that a user can meet, on either side. docs/guarantees.md lists them."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# What can be recorded.
ROW_BYTES = 2 * GIB
LEAVES = 16_384
NODES = 16 * LEAVES  # of a row's tree, with its containers; a larger one is not even flattened
RANK = 30
CHAINS = 65_536  # lanes in one call
SERIES = 4_096  # in one process's run
CHAIN_GAPS = 65_536  # between the ids of a series' chains, over all series of one process's run
BAR_NAMES = 4_096  # in one process's run
BARS = 65_536  # one for each name and chain, in one process's run
FITS = 1 << 24  # under one name, in one process's run
TEXT_BYTES = MIB  # of one text, as UTF-8
TABLE_CELLS = 1_000_000
TABLE_BYTES = 16 * MIB  # as JSON
IMAGE_PIXELS = 1 << 24  # of a figure or a picture, or of all the pictures of a batch
VIDEO_PIXELS = 1 << 27  # over all its frames
VIDEO_FRAMES = 4_096
NAME_CHARS = 256
PATH_CHARS = 1_024
PROSE_CHARS = 4_096  # of each text that trace_nans reports; the rest is cut
CONFIG_BYTES = MIB
TAGS = 64  # of one run
NOTE_CHARS = 16_384
LABEL_BYTES = 4 * MIB  # of the dims and coords of all series in one process's run, as JSON
MUTED = 4_096  # findings, in one run
CAUSES = 16  # calls that trace_nans keeps, in one process's run
CAUSES_OF_A_STEP = 4  # of those, for one wrapped function: one for each chain
PROBE_PROGRAMS = 32  # that probe compiles for one step: one for each form of its arguments

# The wire.
PIECE_BYTES = MIB
MANIFEST_BYTES = 32 * MIB
PAYLOAD_BYTES = ROW_BYTES + MIB
MESSAGE_BYTES = 4 * MIB
REQUEST_BYTES = 2 * MIB  # of an HTTP body: room for a whole config, with tags and a note
WINDOW_BYTES = 64 * MIB  # sent but not acknowledged, for each writer
FRAME_MIN_CHARGE = 4 * KIB  # a tiny frame still costs the server this much memory

# The client.
QUIET_RUNS = 16  # open at once in a process, without a warning
QUEUE_BYTES = 64 * MIB
QUEUE_SECONDS = 0.5
SPOOL_BYTES = 16 * GIB
SPOOL_MEMORY_BYTES = 64 * MIB  # held instead when the spool is full, or its disk fails or hangs
STALL_SECONDS = 6.0  # without any advance, after which flush, close and exit stop waiting
WRITER_SECONDS = 60.0  # the same for our own writer, which a busy machine may starve for long
SIGTERM_SECONDS = 3  # for which native code may keep Python from acting on that signal
LAST_FINDINGS_SECONDS = 1.0  # that close waits for the examination of a run's end
REPLAY_SECONDS = 120.0  # after which trace_nans gives up on a step
RECEIPT_SECONDS = 10.0  # without a word from the server, after which the client connects again
JOB_SERVER_SECONDS = 300.0  # for the server of run(store=) to start, on a crowded file system

# Multi-host jobs.
CLOCK_SKEW_SECONDS = 2.0  # between hosts, besides the time that a process takes to start
CONTACTS = 64  # addresses that a process shows, to tell its job from others

# The store.
SYSTEM_SAMPLES = 128  # of step time and memory, in one run; more are thinned
COMPILATIONS = 256  # in one run; of more, the shortest are left out
BIN_DAYS = 7  # for which a run that was deleted on the page can be restored

# Several servers.
LEASE_SECONDS = 5.0  # for which a dead or paused server keeps its runs; twice that in a folder

# When a run is lost.
SILENT_SECONDS = 30.0
DISCONNECTED_SECONDS = 10.0
