//! A rank's end of the side channel. Its threads keep going while the main one is stuck in MPI.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex, OnceLock, PoisonError, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use signal_hook::{iterator::Signals, low_level};
use tpgate_base::{exit::Exit, ids::Rank, progress, refusal::Refusal, text};
use tpgate_evidence::{Event, RunId, Sink};

use super::{
    BEAT, CollectorAddress, ControlsReport,
    wire::{self, Join, ToCollector, ToRank},
};

/// Files go in pieces of this size, so that heartbeats get through between them.
const PIECE: usize = 1 << 20;
/// How long MPI may take to shut down once the verdict is written.
const SHUTDOWN: Duration = Duration::from_secs(5);

type PostMortem = Box<dyn Fn() -> String + Send + Sync>;

struct Shared {
    rank: Rank,
    writer: Mutex<TcpStream>,
    post_mortem: OnceLock<PostMortem>,
}

pub struct CollectorClient {
    pub run_id: RunId,
    shared: Arc<Shared>,
    finished: mpsc::Receiver<Exit>,
}

fn knock(address: &SocketAddr, join: &Join, timeout: Duration) -> Result<(TcpStream, RunId)> {
    let mut stream = TcpStream::connect_timeout(address, Duration::from_secs(3))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    wire::send(&mut stream, join)?;
    match wire::receive(&mut stream, wire::MAX_STRANGER_BYTES)? {
        ToRank::Welcome(run_id) => Ok((stream, run_id)),
        _ => bail!("no welcome"),
    }
}

impl CollectorClient {
    pub fn join(address: &CollectorAddress, rank: Rank, timeout: Duration) -> Result<Self> {
        let join = Join { secret: address.secret.clone(), rank, host: tpgate_base::host::name() };
        let mut attempts = address.addresses.iter().map(|to| knock(to, &join, timeout));
        let (stream, run_id) = attempts.find_map(Result::ok).with_context(|| {
            format!(
                "rank {rank} on {} cannot reach the run's collector at {:?}; open that port, or set \
                 TPGATE_ADDRESS to an address that it can reach",
                join.host, address.addresses
            )
        })?;
        let writer = Mutex::new(stream.try_clone()?);
        let shared = Arc::new(Shared { rank, writer, post_mortem: OnceLock::new() });
        let mut signals = Signals::new(super::SIGNALS)?;
        // MPICH's launcher tells of a rank's death with this signal, which would kill the survivors.
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())?;
        let (finish, finished) = mpsc::channel();
        let [beating, listening, signalled, panicking] = [(); 4].map(|()| shared.clone());
        thread::spawn(move || {
            loop {
                beating.send(&ToCollector::Beat(progress::snapshot()));
                thread::sleep(BEAT);
            }
        });
        thread::spawn(move || listening.obey(stream, timeout, &finish));
        thread::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                signalled.send(&ToCollector::Signal(super::signal_name(signal)));
                thread::sleep(SHUTDOWN);
                low_level::exit(Exit::Failed as i32);
            }
        });
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            usual(panic);
            panicking
                .send(&ToCollector::Event(Event::Runtime(format!("a bug in tpgate: {panic}"))));
            // Unwinding would wait in MPI_Finalize for ranks that never come.
            low_level::exit(Exit::Failed as i32);
        }));
        Ok(Self { run_id, shared, finished })
    }

    /// Sets what is added to the run folder, as this rank's device log, if the gate fails.
    pub fn on_failure(&self, post_mortem: PostMortem) {
        let _ = self.shared.post_mortem.set(post_mortem);
    }

    pub fn controls_report(&self, controls_report: ControlsReport) {
        self.shared.send(&ToCollector::ControlsReport(controls_report));
    }

    /// Waits for the verdict, and gives its exit code.
    pub fn leave(&self, refusal: Option<Refusal>) -> Exit {
        self.shared.send(&ToCollector::Leave(refusal));
        progress::waiting(|| self.finished.recv()).unwrap_or(Exit::Failed)
    }
}

impl Sink for CollectorClient {
    fn record(&self, event: Event) {
        self.shared.send(&ToCollector::Event(event));
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        self.shared.attach(name, bytes);
    }
}

impl Shared {
    /// A broken line is noticed by the listening thread, and lost evidence by the judge.
    fn send(&self, message: &ToCollector) {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = wire::send(&mut *writer, message) {
            log::debug!("a message was not sent to the collector: {error}");
        }
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        bytes
            .chunks(PIECE)
            .for_each(|piece| self.send(&ToCollector::Attach(name.into(), piece.into())));
    }

    fn obey(
        self: Arc<Self>,
        mut stream: TcpStream,
        timeout: Duration,
        finish: &mpsc::Sender<Exit>,
    ) {
        while let Some(order) = next_order(&mut stream, timeout + 10 * BEAT) {
            match order {
                ToRank::Welcome(_) | ToRank::Beat => {}
                ToRank::Failed => {
                    // A driver that has lost its card may never answer.
                    let shared = self.clone();
                    thread::spawn(move || {
                        let log = shared.post_mortem.get().map(|take| take()).unwrap_or_default();
                        shared.attach(&format!("rank-{}.device.log", shared.rank), log.as_bytes());
                        shared.send(&ToCollector::Examined);
                    });
                }
                ToRank::Finish { exit, abrupt } => {
                    if !abrupt && finish.send(exit).is_ok() {
                        thread::sleep(SHUTDOWN);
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

/// Counts short waits and not the clock, so that a job which was suspended as a whole goes on.
fn next_order(stream: &mut TcpStream, patience: Duration) -> Option<ToRank> {
    stream.set_read_timeout(Some(5 * BEAT)).ok()?;
    for _ in 0..=patience.div_duration_f64(5 * BEAT) as u64 {
        match stream.peek(&mut [0]) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return wire::receive(stream, wire::MAX_STRANGER_BYTES).ok(),
        }
    }
    None
}
