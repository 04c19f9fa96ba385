; Runs a table of tasks on several threads. See pool.py for the reasons.
;
; Threads take tasks in order, by an atomic ticket. A task starts once `after` tasks have
; finished, which separates the phases of a step with no barrier that every thread must reach:
; a worker that wakes late just finds less to do.

; The fields of plan.Task.
%Task = type { ptr, i64, [5 x i64] }
; tasks, their count, failures; the next ticket and the number finished, each on a cache line of
; its own; the caller's floating-point environment.
%Job = type { ptr, i64, i64, [13 x i64], i64, [15 x i64], i64, [15 x i64], [16 x i64] }
; A lock that is released to start it, its job, and whether it has left the job.
%Worker = type { ptr, ptr, i64 }
; TVMFFIAny
%Any = type { i32, i32, i64 }

declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i32 @sched_yield()

; Spin for about as long as a chunk takes; after that, whoever we wait for needs our core.
define internal void @wait_until(ptr %counter, i64 %target) {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more, %again ], [ %more, %yield ]
  %seen = load atomic i64, ptr %counter acquire, align 8
  %reached = icmp sge i64 %seen, %target
  br i1 %reached, label %done, label %again
again:
  %more = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 400000
  br i1 %patient, label %look, label %yield
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}

define internal void @drain(ptr %job) {
entry:
  %argument = alloca %Any
  %result = alloca %Any
  %tasks = load ptr, ptr %job
  %count_at = getelementptr %Job, ptr %job, i32 0, i32 1
  %count = load i64, ptr %count_at
  %failures = getelementptr %Job, ptr %job, i32 0, i32 2
  %tickets = getelementptr %Job, ptr %job, i32 0, i32 4
  %finished = getelementptr %Job, ptr %job, i32 0, i32 6
  br label %take
take:
  %ticket = atomicrmw add ptr %tickets, i64 1 monotonic
  %is_task = icmp slt i64 %ticket, %count
  br i1 %is_task, label %work, label %done
work:
  %task = getelementptr %Task, ptr %tasks, i64 %ticket
  %function = load ptr, ptr %task
  %after_at = getelementptr %Task, ptr %task, i32 0, i32 1
  %after = load i64, ptr %after_at
  call void @wait_until(ptr %finished, i64 %after)
  %address = ptrtoint ptr %task to i64
  ; Type index 1 is an integer.
  %boxed = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %address, 2
  store %Any %boxed, ptr %argument
  store %Any zeroinitializer, ptr %result
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %argument, i32 1, ptr %result)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %finish
fail:
  atomicrmw add ptr %failures, i64 1 monotonic
  br label %finish
finish:
  atomicrmw add ptr %finished, i64 1 acq_rel
  br label %take
done:
  ret void
}

define internal void @serve(ptr %worker) {
entry:
  %start = load ptr, ptr %worker
  %job_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %left = getelementptr %Worker, ptr %worker, i32 0, i32 2
  br label %sleep
sleep:
  call i32 @PyThread_acquire_lock(ptr %start, i32 1)
  %job = load ptr, ptr %job_at
  %environment = getelementptr %Job, ptr %job, i32 0, i32 8
  call i32 @fesetenv(ptr %environment)
  call void @drain(ptr %job)
  store atomic i64 1, ptr %left release, align 8
  br label %sleep
}

define internal void @prepare(ptr %job, ptr %tasks, i64 %count) {
  store %Job zeroinitializer, ptr %job
  store ptr %tasks, ptr %job
  %count_at = getelementptr %Job, ptr %job, i32 0, i32 1
  store i64 %count, ptr %count_at
  %environment = getelementptr %Job, ptr %job, i32 0, i32 8
  call i32 @fegetenv(ptr %environment)
  ret void
}

; Returns the number of tasks that failed. `workers` ends with a null.
define internal i64 @run(ptr %tasks, i64 %count, ptr %workers) {
entry:
  %job = alloca %Job, align 128
  call void @prepare(ptr %job, ptr %tasks, i64 %count)
  br label %next_to_wake
next_to_wake:
  %waking = phi ptr [ %workers, %entry ], [ %after_woken, %wake ]
  %sleeper = load ptr, ptr %waking
  %all_woken = icmp eq ptr %sleeper, null
  br i1 %all_woken, label %join_in, label %wake
wake:
  %job_at = getelementptr %Worker, ptr %sleeper, i32 0, i32 1
  store ptr %job, ptr %job_at
  %has_left = getelementptr %Worker, ptr %sleeper, i32 0, i32 2
  store i64 0, ptr %has_left
  %start = load ptr, ptr %sleeper
  call void @PyThread_release_lock(ptr %start)
  %after_woken = getelementptr ptr, ptr %waking, i64 1
  br label %next_to_wake
join_in:
  call void @drain(ptr %job)
  br label %next_to_collect
next_to_collect:
  %collecting = phi ptr [ %workers, %join_in ], [ %rest, %collect ], [ %rest, %wait ]
  %worker = load ptr, ptr %collecting
  %all_collected = icmp eq ptr %worker, null
  br i1 %all_collected, label %done, label %collect
collect:
  ; A worker that has not woken yet need not: take its start back.
  %rest = getelementptr ptr, ptr %collecting, i64 1
  %lock = load ptr, ptr %worker
  %taken_back = call i32 @PyThread_acquire_lock(ptr %lock, i32 0)
  %never_woke = icmp ne i32 %taken_back, 0
  br i1 %never_woke, label %next_to_collect, label %wait
wait:
  %left = getelementptr %Worker, ptr %worker, i32 0, i32 2
  call void @wait_until(ptr %left, i64 1)
  br label %next_to_collect
done:
  %failures_at = getelementptr %Job, ptr %job, i32 0, i32 2
  %failures = load i64, ptr %failures_at
  ret i64 %failures
}

; A borrowed thread gets its own floating-point environment back.
define internal void @visit(ptr %job) {
  %own = alloca [16 x i64]
  call i32 @fegetenv(ptr %own)
  %environment = getelementptr %Job, ptr %job, i32 0, i32 8
  call i32 @fesetenv(ptr %environment)
  call void @drain(ptr %job)
  call i32 @fesetenv(ptr %own)
  ret void
}

; The same as run, on the threads of an OpenMP runtime. `parallel` is its GOMP_parallel.
define internal i64 @run_on_team(ptr %tasks, i64 %count, ptr %parallel, i32 %threads) {
  %job = alloca %Job, align 128
  call void @prepare(ptr %job, ptr %tasks, i64 %count)
  call void %parallel(ptr @visit, ptr %job, i32 %threads, i32 0)
  %failures_at = getelementptr %Job, ptr %job, i32 0, i32 2
  %failures = load i64, ptr %failures_at
  ret i64 %failures
}

; entry_points(address): writes there the addresses of run, serve and run_on_team.
define i32 @__tvm_ffi_entry_points(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %value_at = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %out = load ptr, ptr %value_at
  store ptr @run, ptr %out
  %second = getelementptr ptr, ptr %out, i64 1
  store ptr @serve, ptr %second
  %third = getelementptr ptr, ptr %out, i64 2
  store ptr @run_on_team, ptr %third
  ret i32 0
}
