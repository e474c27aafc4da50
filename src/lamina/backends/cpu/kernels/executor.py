"""Runs a command buffer on all threads without returning to Python.

The caller publishes one step at a time in a shared control block, and assigns each worker a contiguous range of tasks,
so a core processes the same images in each layer. A worker that finishes its range steals from the others.
Task indices increase across all steps and plans, so a worker that wakes late blocks nobody and runs no stale task.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from lamina.backends.cpu.compiler.ir_values import I64, Floats, Int, Ints, emit_call, get_builder, to_llvm
from lamina.backends.cpu.compiler.registry import inline, kernel, routine, traced
from lamina.backends.cpu.kernels.prefetch import MAX_PREFETCH_REQUESTS, get_prefetch_queue
from lamina.backends.cpu.kernels.simd import as_ints, call_indirect, get_address, to_floats, to_ints, udivmod

# A command buffer has this header, then STEP_WORDS words per step.
NEXT_STEP, BUFFER_SLOTS, RELOCATIONS, RELOCATION_COUNT, FLOAT_MODE, STEPS = range(6)
KERNEL, ARGUMENTS, TASK_COUNT, IS_PARALLEL, USES_PREFETCH, STEP_WORDS = range(6)
COMMANDS, ARENA = range(2)  # the first buffer slots

# The control block. Counters that different threads write are on different cache lines.
PUBLISHED, FIRST_TASK, CURRENT_STEP, CURRENT_FLOAT_MODE = range(4)
FINISHED = 16
SLEEPERS, THREAD_COUNT, STOPPING, YIELD, ACQUIRE, RELEASE = range(32, 38)
WORKER_SLOTS = 48  # slot 0 is the caller's
NEXT_TASK, STOP_TASK, LOCK, ASLEEP, SCRATCH = range(5)
WORKER_WORDS = 16

_SPINS_BEFORE_YIELD = 100  # on a busy machine the thread that we wait for may need this core
_SPINS_BEFORE_SLEEP = 4000  # about a millisecond: longer than Python takes between two small steps


@traced
def _load_atomic(counter: Ints) -> int:
    return _to_int(get_builder().load_atomic(counter.llvm, "seq_cst", 8))


@traced
def _store_atomic(counter: Ints, value: int) -> None:
    get_builder().store_atomic(to_llvm(value), counter.llvm, "release", 8)


@traced
def _exchange_atomic(counter: Ints, value: int) -> int:
    return _to_int(get_builder().atomic_rmw("xchg", counter.llvm, to_llvm(value), "seq_cst"))


@traced
def _add_atomic(counter: Ints, value: int) -> int:
    return _to_int(get_builder().atomic_rmw("add", counter.llvm, to_llvm(value), "seq_cst"))


@traced
def _try_increment(counter: Ints, expected: int) -> int:
    """Compare-and-swap: increments `counter` if it equals `expected`, and returns whether it did."""
    outcome = get_builder().cmpxchg(counter.llvm, to_llvm(expected), to_llvm(expected + 1), "seq_cst")
    return _to_int(get_builder().zext(get_builder().extract_value(outcome, 1), I64))


@traced
def _pause_core() -> None:
    emit_call("lamina_pause", ir.VoidType())


@traced
def _swap_float_mode(mode: int) -> int:
    return _to_int(emit_call("lamina_swap_float_mode", I64, to_llvm(mode)))


def _to_int(llvm: Any) -> int:
    return Int(llvm)  # type: ignore[return-value]


@inline
def _run_task(step: Ints, task: int, scratch: Floats) -> None:
    queue = get_prefetch_queue(scratch)
    queue[0], queue[1] = 0, MAX_PREFETCH_REQUESTS * step[USES_PREFETCH]
    call_indirect(step[KERNEL], step[ARGUMENTS], task, scratch)


@kernel
def run_fused_loop(task: int, scratch: Floats, stages: Ints, stage_count: int) -> None:
    """Runs one micro-batch through all stages. A stage is (kernel, arguments, task count, tasks per micro-batch)."""
    for _ in range(stage_count):
        for stage_task in range(task * stages[3], min(stages[2], (task + 1) * stages[3])):
            get_prefetch_queue(scratch)[0] = 0
            call_indirect(stages[0], stages[1], stage_task, scratch)
        stages += 4


@inline
def _get_worker_slot(control: Ints, thread: int) -> Ints:
    return control + (WORKER_SLOTS + WORKER_WORDS * thread)


@routine
def run_published_tasks(control: Ints, thread: int) -> None:
    """Runs published tasks until none is left."""
    done, thread_count, float_mode = 0, control[THREAD_COUNT], 0
    for victim in range(thread, thread + thread_count):
        slot = _get_worker_slot(control, victim if victim < thread_count else victim - thread_count)
        task_index = _load_atomic(slot + NEXT_TASK)
        while task_index < _load_atomic(slot + STOP_TASK):
            # Neither the step nor the scratch can change while a task is unfinished.
            if _try_increment(slot + NEXT_TASK, task_index):
                if thread and float_mode != control[CURRENT_FLOAT_MODE]:
                    float_mode = control[CURRENT_FLOAT_MODE]
                    _swap_float_mode(float_mode)
                scratch = to_floats(_get_worker_slot(control, thread)[SCRATCH])
                _run_task(to_ints(control[CURRENT_STEP]), task_index - control[FIRST_TASK], scratch)
                done += 1
            task_index = _load_atomic(slot + NEXT_TASK)
    if done:
        _add_atomic(control + FINISHED, done)


@inline
def _back_off(control: Ints, spins: int) -> None:
    if spins < _SPINS_BEFORE_YIELD:
        _pause_core()
    else:
        call_indirect(control[YIELD])


@inline
def _wake_workers(control: Ints) -> None:
    if _load_atomic(control + SLEEPERS):
        for thread in range(1, control[THREAD_COUNT]):
            if _exchange_atomic(_get_worker_slot(control, thread) + ASLEEP, 0):
                _add_atomic(control + SLEEPERS, -1)
                call_indirect(control[RELEASE], _get_worker_slot(control, thread)[LOCK])


@inline
def _run_in_parallel(control: Ints, step: Ints) -> None:
    first, task_count, thread_count = control[PUBLISHED], step[TASK_COUNT], control[THREAD_COUNT]
    control[CURRENT_STEP], control[FIRST_TASK] = get_address(step), first
    for thread in range(thread_count):
        slot, rounded = _get_worker_slot(control, thread), task_count * thread + thread_count - 1
        # In this order the range appears empty until both bounds are written.
        _store_atomic(slot + NEXT_TASK, first + udivmod(rounded, thread_count)[0])
        _store_atomic(slot + STOP_TASK, first + udivmod(rounded + task_count, thread_count)[0])
    _exchange_atomic(control + PUBLISHED, first + task_count)
    _wake_workers(control)
    run_published_tasks(control, 0)
    spins = 0
    while _load_atomic(control + FINISHED) < first + task_count:
        _back_off(control, spins)
        spins += 1


@routine
def run_worker(control: Ints, thread: int) -> None:
    slot = _get_worker_slot(control, thread)
    call_indirect(control[ACQUIRE], slot[LOCK], 1)  # from now on, acquiring the lock blocks this worker
    last_published = spins = 0
    while not _load_atomic(control + STOPPING):
        published = _load_atomic(control + PUBLISHED)
        if published > last_published:
            run_published_tasks(control, thread)
            last_published, spins = published, 0
        elif spins < _SPINS_BEFORE_SLEEP:
            _back_off(control, spins)
            spins += 1
        else:
            _add_atomic(control + SLEEPERS, 1)
            _exchange_atomic(slot + ASLEEP, 1)
            if _load_atomic(control + PUBLISHED) > last_published or _load_atomic(control + STOPPING):
                # Avoid a lost wake-up: the caller may have read SLEEPERS before this worker incremented it.
                _wake_workers(control)
            call_indirect(control[ACQUIRE], slot[LOCK], 1)
            spins = 0


@routine
def stop_workers(control: Ints) -> None:
    _exchange_atomic(control + STOPPING, 1)
    _wake_workers(control)


@routine
def run_steps(commands: Ints, stop: int, scratch: Floats, control_address: int) -> None:
    """Runs on the calling thread alone if `control_address` is 0."""
    if control_address:
        control = to_ints(control_address)
        control[WORKER_SLOTS + SCRATCH], control[CURRENT_FLOAT_MODE] = get_address(scratch), commands[FLOAT_MODE]
    previous_mode = _swap_float_mode(commands[FLOAT_MODE])
    run_commands(commands, stop, scratch, control_address)
    _swap_float_mode(previous_mode)


@routine
def run_commands(commands: Ints, stop: int, scratch: Floats, control_address: int) -> None:
    # A relocation is (word index, buffer slot, byte offset): the word receives an address in this run's memory.
    addresses, relocations = commands + commands[BUFFER_SLOTS], commands + commands[RELOCATIONS]
    for index in range(0, 3 * commands[RELOCATION_COUNT], 3):
        commands[relocations[index]] = addresses[relocations[index + 1]] + relocations[index + 2]
    commands[RELOCATION_COUNT] = 0

    for index in range(commands[NEXT_STEP], stop):
        step = commands + (STEPS + STEP_WORDS * index)
        if control_address and step[IS_PARALLEL]:
            _run_in_parallel(to_ints(control_address), step)
        else:
            for task in range(step[TASK_COUNT]):
                _run_task(step, task, scratch)
        commands[NEXT_STEP] = index + 1


class MicroBatchArgs(NamedTuple):
    template: Ints  # a command buffer
    word_count: int
    step_count: int
    buffer_starts: Ints  # of the buffers outside scratch
    buffer_strides: Ints  # in bytes per micro-batch
    buffer_count: int
    arena_offset: int
    commands_offset: int


@kernel
def run_micro_batch(task: int, scratch: Floats, args: MicroBatchArgs, first_micro_batch: int) -> None:
    """Runs a command buffer on this thread, with its arena in scratch and other buffers advanced to one micro-batch."""
    commands, micro_batch = as_ints(scratch + args.commands_offset), first_micro_batch + task
    for word in range(args.word_count):
        commands[word] = args.template[word]
    addresses = commands + commands[BUFFER_SLOTS]
    addresses[COMMANDS], addresses[ARENA] = get_address(commands), get_address(scratch + args.arena_offset)
    for index in range(args.buffer_count):
        addresses[ARENA + 1 + index] = args.buffer_starts[index] + micro_batch * args.buffer_strides[index]
    run_commands(commands, args.step_count, scratch, 0)
