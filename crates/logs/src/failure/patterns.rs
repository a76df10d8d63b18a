//! The phrases by which a line of a log is recognised. Each is a regular expression over bytes.
//!
//! A leading `^` means the start of a clause, so that a phrase is found after any logger's prefix.
//! `<text field>` means [`TEXT_FIELD`]. `\A` means the start of the text that follows the launcher's prefix.
//!
//! When you add a phrase, add a line that has it under `crates/judge/tests/data/lines/`.

/// What a leading `^` stands for.
pub const CLAUSE_START: &str = r"(?:\A|[\]:)|>*] *|== *|[0-9]Z? +|- +|\t)";

/// Errors that no job survives, even if they are logged as a warning or as information.
pub const FATAL_ERRORS: &[&str] = &[
    // CUDA and the driver.
    r"(?:illegal memory access|illegal instruction|uncorrectable \w+ error) (?:was )?encountered",
    r"device-side assert triggered|unspecified launch failure",
    r"NVRM: (?:Xid|.*(?:RmInitAdapter failed|API mismatch))|SXid \(|has fallen off the bus",
    r"Xid (?:[Ee]rror )?[1-9][0-9]*\b|XidCriticalError|GPU is lost",
    // NCCL logs its errors as warnings.
    r"NCCL WARN ",
    r"Watchdog caught collective operation timeout|watchdog (?:thread terminated|got stuck)",
    r"Watchdog timeout \(self|Heartbeat monitor timed out|taking the entire process down",
    // The kernel.
    r"blocked for more than [0-9]+ seconds|rcu_\w+ (?:self-)?detected stall",
    // An HTTP server's access log.
    r#"HTTP/[0-9.]+" 5[0-9]{2} (?:Internal Server Error|Bad Gateway|Gateway Time)"#,
];

/// Of the failures, those that are beyond doubt even if the job exited with 0: an error of CUDA or
/// NCCL, an Xid, or a crash. A healthy server prints many of the others, above all as it shuts down.
pub const CERTAIN: &[&str] = &[
    // CUDA, its libraries and the driver.
    r"(?i:illegal memory access|misaligned address|gpuassert)|device-side assert triggered",
    r"(?:illegal instruction|uncorrectable \w+ error) (?:was )?encountered|unspecified launch failure",
    r"(?i:\b(?:cuda|hip|cublas|cudnn|cutlass|nvrtc|nccl)(?: runtime| driver| kernel)? (?:error|failure|exception)\b)",
    r"\b(?:cuda|hip)Error[A-Z][a-z]{2}|\bCUDA_ERROR_[A-Z]|\bCU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_[A-RT-Z]",
    r"Xid|NVRM: |has fallen off the bus|GPU is lost|GPU Reset Required|Memory access fault by GPU",
    // NCCL.
    r"NCCL WARN |\bnccl[A-Z][A-Za-z]+Error\b|ncclInvalid[AU]|NCCL operations have failed",
    r"Watchdog caught collective operation timeout|Timeout at NCCL work",
    // Crashes.
    r"(?i:segmentation (?:fault|violation))|[Ss]egfault|Bus error|\(core dumped\)|Fatal Python error",
    r"\bSIG(?:SEGV|ABRT|BUS|ILL|FPE)\b|(?i:signal:? \(?(?:4|6|7|8|11)\b)|Process received signal",
    r"(?i:exit[ _]?(?:code|status)\s*[:=]?\s*\(?(?:-(?:4|6|7|8|11)|13[24569])\b)",
    r"terminate called|panicked at |double free|stack smashing|\w+Sanitizer: |Kernel panic",
    r"MPI_ABORT was invoked|application called MPI_Abort|general protection fault",
    // tpgate's own verdict.
    r"FAIL: [0-9]+ of [0-9]+ ",
];

/// A process says that it is still waiting for another. That is a hang if the log ends with it.
pub const WAITS: &[&str] = &[r"No available shared memory broadcast block found in "];

/// What a server goes on printing while its engine hangs.
pub const IDLE_LINES: &[&str] =
    &[r#"generation throughput: 0\.0 |"GET /(?:health|metrics|ping)|\A\s*$"#];

/// The names of the fields that quote a prompt or an answer.
pub const TEXT_FIELD: &str = r"(?i:(?:(?:assistant|chat|completion|decoded|delta|expected|final|full|generated|input|message|model|new|output|prompt|raw|reasoning|response|system|user)_?)*(?:prompt|text|generated|output|response|answer|completion|content)s?)";

/// Errors, unless a mild log level comes before them.
pub const ERRORS: &[&str] = &[
    // The levels of loggers: in words, glog's, TensorRT's and logfmt's.
    r"(?:\A|[\s\[(<|:*]|==)(?:ERROR|FATAL|CRITICAL|PANIC|SEVERE)(?:[\]:)>!]|\s+\S)",
    r"\[ ?(?i:error|fatal|critical|crit) *\]|\[[EF]\]|(?:\A|\s)level=(?:error|fatal) .*msg=",
    r"(?:\A|[\s\[:])[EF][0-9]{4} [0-9]{2}:[0-9]{2}|\[[EF] \w+\.\w+:[0-9]+\]",
    r"^[EF] [\w/]+\.(?:cc|cpp):[0-9]+\]",
    // Any program.
    r"\w error: [A-Za-z]|with error:|\A(?:ERROR|Error|FATAL)$|\[ERR\]|\bfatal +: ",
    r"[\w)] failed(?:: | with | for | on | at | in |[.!]?$)",
    r": (?:Connection (?:refused|timed out)|No route to host|Resource temporarily unavailable|Broken pipe)",
    r"(?i:(?:caught|unhandled|uncaught) (?:an |\S+ )?exception|stack overflow)|overflowed its stack",
    r"Stack trace \(most recent call|[a-z),] timed out(?:$|[.,:!]| (?:and|after|waiting|while|on|in)\b)",
    r"^(?i:(?:fatal |internal |internal_|runtime |unhandled |unexpected )?error|fatal|panic) ?[:!]",
    r"^Error (?:in|while|when|during|from|on|at|response|occurred|[a-z]+ing|[1-9][0-9]*)\b",
    r"(?i:fatal error|unrecoverable error|internal error:|error code [1-9][0-9]*:)",
    r"(?i:(?:failed|terminated|aborted|exiting|aborting) (?:with|due to) (?:an |the following )?(?:error|exception))",
    r"^Failed[:,] |(?i:failed to (?:load|initiali[sz]e|start|launch|create|deserialize|run) (?:the )?(?:model|engine|worker|server|executor|kernel))",
    r"(?i:out of memory|cannot allocate memory|failed to allocate|no space left on device)",
    r"Disk quota exceeded|Too many open files|Input/output error|Stale file handle",
    // Python.
    r"Traceback \(most recent call last\)|Fatal Python error|Exception in (?:thread|callback|ASGI)",
    r"^(?:\w+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|ExceptionGroup)(?:\(\w+\))?: ",
    r"(?:\A|\]:? *|\) )(?:\w+\.)*[A-Z]\w*(?:Error|Exception|Interrupt):?$",
    r"^(?:\w+\.)+(?:\w*error|timeout|\w+Timeout|Timeout\w*|Unsupported|Empty|\w+Failed)(?:: |$)",
    r"^(?:SystemExit: [^0]|StopIteration)|BrokenProcessPool: ",
    r"(?i:(?:uncaught|unhandled) exception|(?:hit|raised|threw|encountered) an? (?:exception|error))",
    r"^(?:[a-z_]\w*\.)+(?:errors|exceptions|exc)\.[A-Z]\w+(?::|$)",
    r"^Process \w+-[0-9:]+:$",
    r"Task exception was never retrieved|During handling of the above exception",
    r"Exception raised from |: No module named ",
    // C, C++, Rust and glibc.
    r"::\w*(?:_error|Error|Exception): |std::(?:bad_\w+|\w+_error|out_of_range|invalid_argument)|\bwhat\(\): ",
    r"(?i:assertion\b.*\bfailed|assertion failure)|ASSERT FAILED|_ASSERT\(.*\) failed|Check failed: ",
    r"pure virtual method called|panicked at |memory allocation of [0-9]+ bytes failed",
    r"double free|corrupted (?:double-linked list|size vs|top size)|Fatal glibc error",
    r"\b(?:free|malloc|realloc|munmap_chunk|malloc_consolidate|mremap_chunk)\(\): \w",
    r"\*\*\* (?:stack smashing|buffer overflow|glibc) detected|\w+Sanitizer: ?\w",
    r"error while loading shared libraries|symbol lookup error|version .GLIBC\w*_[0-9.]+' not found",
    // CUDA and its libraries.
    r"too many resources requested for launch|busy or unavailable|CUDA:? unknown error",
    r"GPU Reset Required|Memory access fault by GPU",
    r"(?i:illegal memory access|misaligned address|no kernel image is available|gpuassert)",
    r"(?i:\b(?:cuda|hip|cublas|cudnn|cutlass|nvrtc|nccl)(?: runtime| driver| kernel)? (?:error|failure|exception)\b)",
    r"(?i:cuda runtime (?:\(|error)|nccl error|nccl (?:operation |collective )?time(?:d )?out (?:in|on|after))",
    r"\b(?:cuda|hip)Error[A-Z][a-z]{2}|\bCUDA_ERROR_[A-Z_]+(?:$|[^A-Z_=])|\bNV(?:ML|RTC)_ERROR_[A-Z]",
    r"\bCU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_[A-RT-Z]|\bnccl[A-Z][A-Za-z]+Error\b|ncclInvalid[AU]",
    r"\b(?:cuda|cu|nccl|cublas|MPI_|ibv_)[A-Z_a-z]+(?:\([^)]*\))? (?:failed|returned (?:error|[1-9]))",
    r"driver version is insufficient|no CUDA-capable device|Failed to initialize NVML",
    r"NVIDIA-SMI has failed|Unable to determine the device handle|== Invalid __\w+__ ",
    // TensorRT.
    r"(?i:trt_log\[(?:internal_)?error\])",
    // torch.distributed, Gloo and Ray.
    r"Timeout at NCCL work|detected by watchdog|due to a collective timeout|before timing out",
    r"(?i:nccl (?:watchdog )?timeout)(?:$|[.!])",
    r"NCCL communicator was aborted|NCCL operations have failed|Connection closed by peer",
    r"Connection reset by peer|Timed out waiting [0-9]+ ?ms|[Tt]imed out after [0-9]+ ?(?:ms|s)",
    // vLLM and SGLang.
    r"Engine(?:Core)? (?:core initialization |process )?failed|WorkerProc (?:\w+ )?failed",
    r"Engine (?:iteration timed out|loop (?:has )?died)|Background loop has errored",
    r"EngineDeadError|Initialization failed\. |Health check failed",
    // The kernel.
    r"segfault at [0-9a-f]+|general protection fault|traps: .* trap |Kernel panic|\bBUG: |\bOops: ",
    r"\[Hardware Error\]|I/O error, dev |EDAC .* UE ",
    r"page allocation failure|-fs error \(|hard LOCKUP",
    r"AER: Uncorrect|severity=Uncorrect|LustreError: ",
    // Shells.
    r": command not found|: [0-9]+: \S+: not found$|: unbound variable|syntax error near ",
    r"(?:: line [0-9]+|sh): .*: (?:No such file or directory|Permission denied|cannot execute)",
    r"(?i:exec format error)|can't open file ",
    // MPI libraries.
    r"Failing at address|Local abort (?:before|after) MPI_|unable to reach each other",
    r"An error occurred in MPI_|MPI_ERR_[A-Z]|MPI_ERRORS_ARE_FATAL \(|(?:ORTE|OPAL|PMIX|PRTE)_ERROR_LOG",
    r"RETRY EXCEEDED ERROR|Transport retry count exceeded",
];

/// A process or the job ended badly, whatever the level of the line.
pub const FATAL_ENDINGS: &[&str] = &[
    // Exit codes and signals, as any supervisor words them.
    r"(?i:\bexit(?:ed|ing)?(?: with)?(?: exit)?[ _]?(?:code|status)(?: of| was| is)?\s*[:=]?\s*\(?-?[1-9])",
    r"(?i:(?:failed|exits|finished|died|terminated) with (?:return ?|error )?(?:code|status)[ :=]+-?[1-9])",
    r"(?i:non-?zero (?:exit|status|return|code)|\breturn ?code ?[:=] ?-?[1-9])",
    r"(?i:(?:exited|killed|terminated|died) (?:on|by|with|from|due to) (?:signal\b|<?(?-i:SIG[A-Z]|Signals\.)))",
    r"died unexpectedly|(?:exited|terminated|killed) unexpectedly|unexpectedly (?:died|exited)",
    r"\(core dumped\)|Signal [0-9]+ \(SIG[A-Z]+\) received",
    // torchrun, vLLM, SGLang and Ray.
    r"Sending process [0-9]+ closing signal|Received \S+ death signal|ChildFailedError",
    r"Received sigquit from a child|SIGQUIT received|Child process unexpectedly failed|scheduler is dead",
    r"[Aa] worker died or was killed|The actor (?:died|is dead)|killed due to (?:the node|memory)",
    // The kernel's and other out-of-memory killers.
    r"invoked oom-killer|oom-kill:|[1-9][0-9]* oom[-_]kill event|Killed process [0-9]+|oom_reaper: ",
    r"killed by the OOM killer|Failed with result '",
    // Open MPI and PRRTE.
    r"MPI_ABORT was invoked|Primary job +terminated normally, but|noticed that process rank",
    r"(?:mpirun|mpiexec|prterun|orterun)(?: was unable to| has exited due to|: (?:Forwarding|killing|abort))",
    r"(?:ORTE|PRTE) (?:has lost communication|was unable to)|daemon has unexpectedly failed",
    r"peer process has unexpectedly disconnected|not enough slots available|It looks like \w+ failed",
    r"time limit for job execution has been reached|Process received signal",
    // MPICH and Intel MPI.
    r"BAD TERMINATION OF ONE|APPLICATION TERMINATED WITH|application called MPI_Abort",
    r"caused collective abort|Sending Ctrl-C to processes",
    r"Abort\([0-9]+\) on node|HYDU?_\w+ \(.*\): .*(?:failed|error)|APPLICATION TIMED OUT",
    // Slurm, PBS and LSF.
    r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?(?:CANCELLED|FAILED)|DUE TO (?:TIME LIMIT|NODE FAIL|PREEMPT)",
    r"srun: (?:Job step aborted|Force Terminated|Terminating |forcing job|Cancelled)|Terminating StepId",
    r"allocation [0-9]+ has been revoked|has exceeded its time limit",
    r"Exceeded \w+ memory limit|mem(?:ory)? limit exceeded|Aborted by PBS|qsub: Job (?:exceeds|rejected)",
    r"PBS: job killed|\bTERM_(?:MEMLIMIT|RUNLIMIT|CPULIMIT|OWNER|ADMIN|PREEMPT)",
    // Docker and Kubernetes.
    r#""OOMKilled": true|reached the specified backoff limit|code=(?:killed|dumped), status="#,
    r"\bOOMKilled(?:\s|$|[,)])|CrashLoopBackOff|ImagePullBackOff|ErrImagePull|RunContainerError",
    r"Back-off restarting failed|BackoffLimitExceeded|\bDeadlineExceeded\b|The node was low on resource",
    r"OCI runtime \w+ failed|failed liveness probe|Exited \([1-9][0-9]*\)",
    // CI systems.
    r"##\[error\]|has exceeded the maximum execution time|The operation was canceled\.",
    // tpgate.
    r"FAIL: [0-9]+ of [0-9]+ |has lost the run's collector",
];

/// A process or the job ended badly, unless a mild log level comes first.
pub const ENDINGS: &[&str] = &[
    // Signals, as shells and crash handlers name them.
    r"(?i:segmentation (?:fault|violation))|Segfault encountered|Bus error|terminate called|terminating (?:with|due to) uncaught",
    r"^(?:Killed|Aborted|Terminated|Hangup|Abort trap|Illegal instruction|Floating point exception|Quit|Broken pipe|Alarm clock|Bad system call|Trace/\w+ trap|User defined signal [12]|\w+ \w+ limit exceeded)(?:: [0-9]+)?\.?$",
    r"(?:line [0-9]+: +[0-9]+|\[[0-9]+\][+-]|\A[0-9]+) +(?:(?i:killed)|Aborted|Terminated|Hangup|Illegal|Floating|Broken|Quit|Alarm|Trace/|User defined|Exit [1-9]|\w+ (?:\w+ )?limit exceeded)",
    r"(?i:caught|received|got) (?:fatal )?(?:[Ss]ignal:? )?(?:(?:4|6|7|8|9|11)\b|SIG(?:SEGV|ABRT|BUS|ILL|FPE|KILL))",
    r"\*\*\* (?:SIG[A-Z]+|Aborted at) |Signal: \w.* \([0-9]+\)|timeout: sending signal",
    // Any supervisor or test runner, and tpgate.
    r"(?i:\b(?:job|step|rank|worker|process|container|pod)\b\S*(?: \S+)? (?:was|has been|got) (?:aborted|killed|cancell?ed|evicted|deleted|OOM.?killed))",
    r"\w (?:died|crashed)(?:$|[.,:!]| (?:with|during|while|on|in|at)\b)|\brc=-?[1-9]|\w FAILED(?:$|[.!])",
    r"^(?i:(?:the )?(?:job|run|engine|worker|process|task|rank|test|command|inference|generation)(?: \S*[0-9]\S*)? (?:has |was )?(?:failed|died|crashed|killed|aborted|timed out))(?:$|[ .:,!])",
    r"^(?:FAIL|FAILED|FAILURE)(?:$|[ :!])",
    r"&&&& FAILED|\[ +FAILED +\]|\b[1-9][0-9]* failed(?:,| in )",
    r"zsh: (?:killed|abort|bus error|terminated)|make(?:\[[0-9]+\])?: \*\*\* ",
    // Slurm, PBS and Kubernetes.
    r"\b(?:srun|sbatch|salloc|slurmstepd)(?:-\S+)?: (?:error|fatal):",
    r"\b(?:FAILED|TIMEOUT|CANCELLED|OUT_OF_ME\S+|NODE_FAIL|PREEMPTED)[ |]+[0-9]+:[0-9]+",
    r"(?:State[:=] ?|Run time \S+, )(?:FAILED|TIMEOUT|CANCELLED|OUT_OF_MEMORY|NODE_FAIL|PREEMPTED)",
    r"\b[0-9]+/[0-9]+ +(?:(?:Init:)?Error|Evicted|ContainerStatusUnknown)\b|(?:Reason|Status): +(?:Error|Evicted|Failed)$",
];

/// The job ended well, according to whatever ran it.
pub const CLEAN_ENDINGS: &[&str] = &[
    r"(?i:\bexit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)\s*[:=]?\s*0(?:$|[ .,):]))",
    r"\bCOMPLETED[ |]+0:0|\AJob succeeded$|\AFinished: SUCCESS$|&&&& PASSED",
];

/// The last line of a tpgate run that passed.
pub const TPGATE_PASS: &[&str] = &[r"\APASS: [0-9]+ of [0-9]+ cases passed"];

/// The log levels below an error.
pub const MILD_LEVELS: &[&str] = &[
    r"(?:\A|[\s\[(<|:])(?:INFO|DEBUG|TRACE|VERBOSE|NOTICE|WARN|WARNING)(?:$|[\s\]:)>|])",
    r"\[ ?(?i:info|debug|trace|verbose|warn|warning) *\]|\[[IWVD]\]|level=(?:info|debug|warn)",
    r"(?:\A|[\s\[:])[IWV][0-9]{4} [0-9]{2}:[0-9]{2}|\[[IW] \w+\.\w+:[0-9]+\]",
    r"^[IW] [\w/]+\.(?:cc|cpp):[0-9]+\]",
    r"\w*Warning: |\b(?i:warning|warn|note|hint|tip|info|debug|usage): ",
];

/// Lines that look like a failure, and that healthy jobs print.
pub const HARMLESS_LINES: &[&str] = &[
    // A shell that echoes its commands, and a list of a program's options.
    r"\A(?:\++|\$) [^A-Z]|\A--?[a-z][\w-]*[ =]",
    // tpgate's report, which quotes the names of cases and the model's text.
    r"\A(?:PASS|NOT RUN) |\Anot checked[ :]|\Arun folder: |\Atpgate: [0-9]+ s, ",
    // NCCL goes on with another transport, or only reports an event.
    r"NCCL WARN (?:Failed to open lib|NET/Plugin|NET/IB : No |.*(?i:falling back|ignoring|deprecated))",
    r"NCCL WARN NET/OFI .*(?:initialization failed|Only EFA|Unable to find a protocol)",
    r"NCCL WARN .*async (?:error )?event.*(?:port active|client reregistration|GID table change)",
    // SGLang puts some requests back in its queue.
    r"Decode out of memory happened",
    // Optional parts that are absent, or loaded twice.
    r"Unable to register cu\w+ factory|Error in cpuinfo|Ignore import error|pip's dependency resolver",
    r"going to /tmp instead|\AState: +Terminated$",
];

/// The program says that it handled the error that it reports.
pub const RECOVERIES: &[&str] = &[
    r"(?i:[,;.:(] *(?:falling back|retrying|will retry|ignored\.?$|non-fatal)|safe(?:ly| to) ignore)",
];

/// Parts of a line that are left out before it is searched.
pub const HARMLESS_PHRASES: &[&str] = &[
    // A prompt or a model's text.
    r#"\b<text field>["']? ?[:=] ?\[?(?:"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?)"#,
    r"(?:\A|\] )(?i:(?:generated |model |output |input )?(?:prompt|text|generated|output|response|answer|completion|assistant|user))(?: ?[0-9]+| ?\[[^\]]*\])?(?:: |=).*",
    r"\bcase=\S+",
    // A count of none, a measured error, or a setting.
    r"(?i:\b(?:errors?|exceptions?|fail|failed|failures?|fatal|critical|oomkilled|faults?|of memory)(?: events| count)?\]?(?: ?[:=] *| )(?:0|none|null|false|no error|success)(?:\.?$|[,;)]| +[(|]| +\w+[:=]))",
    r"(?i:error ?[:=] *(?:[0-9]+\.[0-9]+|[0-9]e-[0-9]+)(?:e[+-]?[0-9]+)?%?(?:$|[,;)]| +[(<|]| +\w+[:=]))",
    r"(?i:(?:(?:\A|[,;:(] *|\b(?:with|and|found|saw) )(?:0|no|zero)|\bwithout) (?:\w+ ){0,2}(?:errors?|failed|crashed|died|timed out|failures?|segmentation faults?|out of memory|oom.kill|illegal memory access(?:es)?)\b)",
    r"ERROR SUMMARY: 0 |(?i:error (?:handling|checking|logging|reporting|count|rate)\b)",
    r"(?i:(?:level|verbosity|severity|on.error)(?: set)?(?: ?: *| = | to | is | )(?:error|fatal|critical|fail)\b)",
];

/// How a sentence of a model's answer may start.
pub const SENTENCE_STARTS: &[&str] = &[
    r"\A(?:An?|The|This|That|If|When|To|In|It|You|Your|I|Here|Sure|What|Why|How|For|Python)[ ,']",
];

/// Words that explain an error and do not report one.
pub const EXPLANATIONS: &[&str] = &[
    r"\A[^:]* (?:means|occurs|happens|indicates|is (?:an?|what|when|raised|thrown|caused)|you (?:see|get))\b",
];

/// Text in quotation marks or backquotes.
pub const QUOTATIONS: &[&str] = &[r#""[^"]*"|`[^`]*`|\B'[^']*'"#];
