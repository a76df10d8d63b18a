//! A rank's connection to the collector. Its threads send heartbeats and receive the verdict even
//! while the main thread is stuck in MPI.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use signal_hook::{iterator::Signals, low_level};
use tpgate_base::{
    digest::Digest, exit::Exit, ids::Rank, progress, refusal::Refusal, sync::lock, text,
};
use tpgate_evidence::{Event, RunId, Sink};

use super::{
    CollectorAddress, ControlsReport, HEARTBEAT_INTERVAL,
    wire::{self, Join, ToCollector, ToRank},
};

/// Files are sent in pieces of this size, so that heartbeats can be sent between the pieces.
const FILE_PIECE_BYTES: usize = 1 << 20;
/// How long MPI may take to shut down once the verdict is written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

type PostMortem = Box<dyn Fn() -> String + Send + Sync>;

struct Shared {
    /// It names the rank in the events of the threads that send.
    span: tracing::Span,
    rank: Rank,
    writer: Mutex<TcpStream>,
    post_mortem: OnceLock<PostMortem>,
}

pub struct CollectorClient {
    pub run_id: RunId,
    shared: Arc<Shared>,
    finished: mpsc::Receiver<Exit>,
    soak_judged: mpsc::Receiver<Option<f64>>,
    /// The digest of the order of the records that were sent.
    order: Mutex<Digest>,
}

fn handshake(address: &SocketAddr, join: &Join, timeout: Duration) -> Result<(TcpStream, RunId)> {
    let mut stream = TcpStream::connect_timeout(address, Duration::from_secs(3))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    wire::send(&mut stream, join)?;
    match wire::receive(&mut stream, wire::MAX_HANDSHAKE_BYTES)? {
        ToRank::Welcome(run_id) => Ok((stream, run_id)),
        _ => bail!("the collector did not accept the connection"),
    }
}

impl CollectorClient {
    /// Connects to the collector. From then on the client sends heartbeats, and reports signals and
    /// panics.
    pub fn join(address: &CollectorAddress, rank: Rank, timeout: Duration) -> Result<Self> {
        let join = Join { secret: address.secret.clone(), rank, host: tpgate_base::host::name() };
        let mut attempts = address.addresses.iter().map(|to| handshake(to, &join, timeout));
        let (stream, run_id) = attempts.find_map(Result::ok).with_context(|| {
            format!(
                "rank {rank} on {} cannot reach the run's collector at {:?}; open that port, or set \
                 TPGATE_ADDRESS to an address that it can reach",
                join.host, address.addresses
            )
        })?;
        let writer = Mutex::new(stream.try_clone()?);
        let shared = Arc::new(Shared {
            span: tracing::Span::current(),
            rank,
            writer,
            post_mortem: OnceLock::new(),
        });
        let mut signals = Signals::new(super::SIGNALS)?;
        // MPICH's launcher sends this signal when a rank dies, and by default it would kill the
        // surviving ranks.
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())?;
        let (finish, finished) = mpsc::channel();
        let (judged, soak_judged) = mpsc::channel();
        let [for_heartbeats, for_receiving, for_signals, for_panics] =
            [(); 4].map(|()| shared.clone());
        thread::spawn(move || {
            loop {
                for_heartbeats.send(&ToCollector::Heartbeat(progress::snapshot()));
                thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
        thread::spawn(move || for_receiving.receive_loop(stream, timeout, &finish, &judged));
        thread::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                for_signals.send(&ToCollector::Signal(super::signal_name(signal)));
                thread::sleep(SHUTDOWN_TIMEOUT);
                low_level::exit(Exit::Failed as i32);
            }
        });
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            previous_hook(panic);
            for_panics
                .send(&ToCollector::Event(Event::Runtime(format!("a bug in tpgate: {panic}"))));
            // Unwinding would wait in MPI_Finalize for ranks that never come.
            low_level::exit(Exit::Failed as i32);
        }));
        Ok(Self { run_id, shared, finished, soak_judged, order: Mutex::default() })
    }

    /// Sets the function that produces this rank's device log, which is added to the run folder if
    /// the gate fails.
    pub fn on_failure(&self, post_mortem: PostMortem) {
        let _ = self.shared.post_mortem.set(post_mortem);
    }

    /// Returns a function that ends the run because a file of the checkpoint has changed. It never
    /// returns, so that nothing which was computed from that file becomes evidence.
    pub fn checkpoint_changed(&self) -> impl Fn(&str) + Send + Sync + 'static {
        let shared = self.shared.clone();
        move |what| {
            shared.send(&ToCollector::CheckpointChanged(what.to_owned()));
            loop {
                thread::park();
            }
        }
    }

    /// Has one case of a soak judged. `run` records it, and returns the bytes that it gave to
    /// collective calls. Returns the seconds that the soak has lasted, or `None` if the run has failed.
    pub fn soak_case(&self, is_first: bool, run: impl FnOnce() -> usize) -> Option<f64> {
        let before = *lock(&self.order);
        self.shared.send(&ToCollector::SoakCaseEnded { bytes: run(), is_first });
        let seconds = progress::waiting(|| self.soak_judged.recv()).ok()??;
        // The records of a case that has passed never reach the journal.
        *lock(&self.order) = before;
        Some(seconds)
    }

    pub fn send_controls_report(&self, controls_report: ControlsReport) {
        self.shared.send(&ToCollector::ControlsReport(controls_report));
    }

    /// Tells the collector that this rank is done, waits for the verdict and returns its exit code.
    pub fn finish_and_wait(&self, refusal: Option<Refusal>) -> Exit {
        self.shared.send(&ToCollector::Finished(refusal));
        progress::waiting(|| self.finished.recv()).unwrap_or(Exit::Failed)
    }
}

impl Sink for CollectorClient {
    fn record(&self, mut event: Event) {
        let mut so_far = lock(&self.order);
        *so_far = event.add_to_order(*so_far);
        if let Event::Done { order } = &mut event {
            *order = Some(*so_far);
        }
        self.shared.send(&ToCollector::Event(event));
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        self.shared.attach(name, bytes);
    }
}

impl Shared {
    /// Errors are only logged. The receiving thread notices a broken connection, and the judge
    /// notices missing evidence.
    fn send(&self, message: &ToCollector) {
        let mut writer = lock(&self.writer);
        if let Err(error) = wire::send(&mut *writer, message) {
            tracing::debug!(parent: &self.span, "a message was not sent to the collector: {error}");
        }
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        bytes
            .chunks(FILE_PIECE_BYTES)
            .for_each(|piece| self.send(&ToCollector::Attach(name.into(), piece.into())));
    }

    fn receive_loop(
        self: Arc<Self>,
        mut stream: TcpStream,
        timeout: Duration,
        finish: &mpsc::Sender<Exit>,
        judged: &mpsc::Sender<Option<f64>>,
    ) {
        while let Some(message) = next_message(&mut stream, timeout + 10 * HEARTBEAT_INTERVAL) {
            match message {
                ToRank::Welcome(_) | ToRank::Heartbeat => {}
                ToRank::SoakJudged(seconds) => drop(judged.send(seconds)),
                ToRank::SendDeviceLog => {
                    // The log is made on its own thread, because a driver that has lost its GPU may
                    // never answer.
                    let shared = self.clone();
                    thread::spawn(move || {
                        let log =
                            shared.post_mortem.get().map(|make_log| make_log()).unwrap_or_default();
                        shared.attach(&format!("rank-{}.device.log", shared.rank), log.as_bytes());
                        shared.send(&ToCollector::DeviceLogSent);
                    });
                }
                ToRank::Finish { exit, abrupt } => {
                    if !abrupt && finish.send(exit).is_ok() {
                        thread::sleep(SHUTDOWN_TIMEOUT);
                    }
                    low_level::exit(exit as i32);
                }
            }
        }
        text::print_error(&format!(
            "tpgate: rank {} has lost the run's collector (rank 0, or tpgate-launch), so the run fails",
            self.rank
        ));
        low_level::exit(Exit::Failed as i32);
    }
}

/// Waits for the collector's next message. It counts short waits instead of reading the clock, so
/// that a job that was suspended as a whole does not time out when it resumes.
fn next_message(stream: &mut TcpStream, timeout: Duration) -> Option<ToRank> {
    stream.set_read_timeout(Some(5 * HEARTBEAT_INTERVAL)).ok()?;
    for _ in 0..=timeout.div_duration_f64(5 * HEARTBEAT_INTERVAL) as u64 {
        match stream.peek(&mut [0]) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return wire::receive(stream, wire::MAX_HANDSHAKE_BYTES).ok(),
        }
    }
    None
}
