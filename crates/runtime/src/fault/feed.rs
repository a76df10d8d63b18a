//! Faults in what a rank feeds, what it reports, and whether it goes on at all.

use std::{ops::Range, thread, time::Duration};

use signal_hook::{consts, low_level};
use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::{DeviceId, Event, Schedule, Sink};
use tpgate_kernels::Tensor;
use tpgate_manifest::fault::Kind;
use tpgate_model::Tap;

use super::{FaultInjector, Faulty};

impl FaultInjector<'_> {
    /// The prompt as this rank made it.
    pub fn prompt(&self, prompt: &mut Vec<TokenId>) {
        let last = prompt.len() - 1;
        match self.aim {
            Some((fault, _)) if fault.kind == Kind::WrongPrompt => {
                let token = &mut prompt[fault.token.unwrap_or(last / 2).min(last)];
                *token = TokenId((token.0 + 1) % self.checkpoint.config.vocab_size as u32);
            }
            Some((fault, _)) if fault.kind == Kind::LongPrompt => prompt.extend([prompt[last]; 4]),
            _ => return,
        }
        self.fire();
    }

    /// The tokens of one chunk: those that are fed, and those that the receipt owns up to.
    pub fn chunk<'a>(
        &self,
        prompt: &'a [TokenId],
        schedule: Schedule,
        step: Range<usize>,
    ) -> (&'a [TokenId], &'a [TokenId]) {
        let honest = &prompt[step.clone()];
        self.enter(Site::EMBED, step.clone());
        let Some(kind @ (Kind::ReplayChunk | Kind::Misfeed)) = self.due() else {
            return (honest, honest);
        };
        let first = schedule.step(self.state().from.unwrap_or_default()).start.min(step.start);
        let replayed = &prompt[first.saturating_sub(schedule.chunk)..][..honest.len()];
        if replayed != honest {
            self.fire();
        }
        (replayed, if kind == Kind::Misfeed { replayed } else { honest })
    }
}

impl Tap for Faulty<'_, &mut dyn Tap> {
    fn fed(&mut self, tokens: &[TokenId]) {
        self.0.fed(tokens);
    }

    fn entering(&mut self, site: Site, launch: Range<usize>) {
        let injector = self.1;
        injector.enter(site, launch.clone());
        match injector.due() {
            Some(Kind::Kill) => drop(low_level::raise(consts::SIGKILL)),
            Some(Kind::Stop) => drop(low_level::raise(consts::SIGSTOP)),
            Some(Kind::Hang) => loop {
                thread::park();
            },
            Some(Kind::Slow) => {
                thread::sleep(Duration::from_secs_f64(injector.by(0.2).clamp(0.0, 1e6)))
            }
            _ => return self.0.entering(site, launch),
        }
        injector.fire();
    }

    fn summed(&mut self, site: Site, partial: Tensor, sum: &Tensor) {
        self.0.summed(site, partial, sum);
    }
}

/// A rank's sink, under a fault that needs no model.
pub struct FaultySink<'a> {
    sink: &'a dyn Sink,
    kind: Option<Kind>,
}

impl<'a> FaultySink<'a> {
    pub fn new(
        sink: &'a dyn Sink,
        fault: Option<&super::Fault>,
        rank: tpgate_base::ids::Rank,
        world: usize,
    ) -> Self {
        // It takes two to share a card: the rank that is named, and the next.
        let next = |fault: &super::Fault| fault.rank.is_some_and(|named| named.next(world) == rank);
        let kind = fault.and_then(|fault| match fault.kind {
            Kind::Silent if fault.strikes(rank) => Some(Kind::Silent),
            Kind::SharedGpu if world > 1 && (fault.strikes(rank) || next(fault)) => {
                Some(Kind::SharedGpu)
            }
            _ => None,
        });
        Self { sink, kind }
    }

    pub fn fired(&self) -> bool {
        self.kind.is_some()
    }

    pub fn is_silent(&self) -> bool {
        self.kind == Some(Kind::Silent)
    }

    /// The device that this rank says it is on.
    pub fn device(&self, honest: &DeviceId) -> DeviceId {
        match self.kind {
            Some(Kind::SharedGpu) => DeviceId::Gpu("GPU-shared".to_owned()),
            _ => honest.clone(),
        }
    }
}

impl Sink for FaultySink<'_> {
    fn record(&self, event: Event) {
        if !self.is_silent() {
            self.sink.record(event);
        }
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        self.sink.attach(name, bytes);
    }
}
