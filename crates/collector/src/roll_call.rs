//! Watches the ranks that help rank 0 with an audit or a probe. They leave no journals, so all that
//! is asked of them is that they stay alive until it has a verdict.

use std::{
    collections::BTreeMap,
    net::TcpStream,
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use tpgate_base::{exit::Exit, ids::Rank, sync::lock, text::printable};
use tpgate_evidence::{Finding, FindingKind, RunId};

use super::{
    CollectorAddress, Message,
    listener::{self, Listening},
    wire::{self, ToRank},
};

/// A rank is lost once it has sent no heartbeat for this long.
pub const SILENCE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(250);

struct Helper {
    host: String,
    stream: TcpStream,
    /// It is counted in ticks, so that a job that was suspended does not time out when it resumes.
    silent: Duration,
}

type Helpers = Mutex<BTreeMap<Rank, Helper>>;

pub struct RollCall {
    pub address: CollectorAddress,
    helpers: Arc<Helpers>,
    _listening: Listening,
}

fn dismiss(helpers: &Helpers, exit: Exit, abrupt: bool) {
    for mut helper in std::mem::take(&mut *lock(helpers)).into_values() {
        let _ = wire::send(&mut helper.stream, &ToRank::Finish { exit, abrupt });
    }
}

fn lost(kind: FindingKind, rank: Rank, helper: &Helper, how: &str) -> Finding {
    let message = format!(
        "the checker's own rank {rank}, on {}, {how}\nits share of the work is missing, so this says nothing of the engine",
        printable(&helper.host)
    );
    Finding::new(kind, [rank], message)
}

/// Returns the finding of the first rank that is lost, unless the listener stops before that.
fn watch(helpers: &Helpers, messages: &mpsc::Receiver<Message>) -> Option<Finding> {
    let mut last_tick = Instant::now();
    loop {
        let message = messages.recv_timeout(TICK);
        let helpers = &mut *lock(helpers);
        match message {
            Ok(Message::Joined(rank, host, mut stream)) => {
                let _ = wire::send(&mut stream, &ToRank::Welcome(RunId::Tap));
                helpers.insert(rank, Helper { host, stream, silent: Duration::ZERO });
            }
            Ok(Message::Received(rank, _)) => {
                helpers.entry(rank).and_modify(|it| it.silent = Duration::ZERO);
            }
            Ok(Message::Closed(rank, _)) if helpers.contains_key(&rank) => {
                return Some(lost(FindingKind::RankDied, rank, &helpers[&rank], "has died"));
            }
            Err(RecvTimeoutError::Disconnected) => return None,
            _ => {}
        }
        if last_tick.elapsed() < TICK {
            continue;
        }
        last_tick = Instant::now();
        for (rank, helper) in helpers {
            let _ = wire::send(&mut helper.stream, &ToRank::Heartbeat);
            helper.silent += TICK;
            if helper.silent > SILENCE {
                let how = format!("has sent no heartbeat for {} s", SILENCE.as_secs());
                return Some(lost(FindingKind::RankHung, *rank, helper, &how));
            }
        }
    }
}

impl RollCall {
    /// If a rank is lost, `report` is called on another thread, and the whole job then fails.
    pub fn open(
        local: bool,
        world: usize,
        report: impl FnOnce(Finding) + Send + 'static,
    ) -> Result<Self> {
        let ((sender, messages), helpers) = (mpsc::channel(), Arc::<Helpers>::default());
        let (address, _listening) = listener::open(local, world, sender)?;
        // MPICH's launcher sends this signal when a rank dies, and by default it would kill this one.
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())?;
        let watched = helpers.clone();
        thread::spawn(move || {
            if let Some(finding) = watch(&watched, &messages) {
                report(finding);
                dismiss(&watched, Exit::Failed, true);
                signal_hook::low_level::exit(Exit::Failed as i32);
            }
        });
        Ok(Self { address, helpers, _listening })
    }

    /// Tells the ranks how to exit.
    pub fn close(self, exit: Exit) {
        dismiss(&self.helpers, exit, false);
    }
}
