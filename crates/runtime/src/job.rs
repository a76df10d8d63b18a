//! The steps that ranks take together: devices, agenda, link check, models and cases.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use tpgate_base::{
    ids::Rank,
    progress,
    refusal::{Refusal, RefusalKind, RefuseAs},
    text,
};
use tpgate_collector::CollectorClient;
use tpgate_evidence::{
    Agenda, Backend, CaseRecord, Check, DeviceId, Event, Hello, ModelRecord, SCHEMA, Setup, Sink,
    Task, WeightsRecord,
};
use tpgate_kernels::{Kernels, plain::Plain};
use tpgate_manifest::options::{Options, ReferenceDevice};
use tpgate_model::{LoadedWeights, Model, Reference, Stored, Weights};
use tpgate_numerics::precision::{Numerics, Precision};

use super::{
    cores,
    device::{Device, Wanted},
    generate::CaseRunner,
    suite::{self, Prepared, Suite},
};
use crate::{
    audit::{self, Auditor},
    comm::{Guarded, OutOfStep, Peers, Reducer, Staged, link},
    fault::{FaultInjector, Faulty, FaultySink, Side},
};

pub struct Job<'a> {
    pub peers: &'a Peers<'a>,
    pub options: &'a Options,
    pub hello: Hello,
    pub agenda: Agenda,
    pub prepared: Prepared,
    device: Device,
    staged: Staged<'a>,
}

/// A rank's back ends for one model.
pub struct Engine<'a> {
    suite: &'a Suite,
    kernels: Box<dyn Kernels>,
    witness: Option<Box<dyn Kernels>>,
    weights: Stored<'a>,
    pub record: ModelRecord,
}

impl<'a> Job<'a> {
    pub fn open(
        peers: &'a Peers<'a>,
        line: &CollectorClient,
        manifests: &[PathBuf],
        options: &'a Options,
    ) -> Result<Self> {
        let (rank, world) = (peers.rank, peers.world);
        let wanted = Wanted {
            backend: options.backend,
            share_gpu: options.share_gpu,
            timeout: options.timeout,
        };
        let mut facts = tpgate_base::host::facts();
        let open = || {
            let named = options.inject.as_ref().and_then(|fault| fault.rank).unwrap_or_default();
            ensure!(
                named.0 < world,
                "--inject names rank {named}, and the ranks are 0 to {}",
                world - 1
            );
            let cores = cores::among(peers)?;
            facts.extend([
                ("threads".to_owned(), cores.threads().to_string()),
                ("mpi".to_owned(), peers.library()),
            ]);
            Device::open(peers, cores, &wanted).refuse_as(RefusalKind::Environment)
        };
        let device = peers.together(open, |_| ())?;
        line.on_failure(device.post_mortem());
        facts.extend(device.facts.clone());
        let (staged, sink) =
            (peers.staged(), FaultySink::new(line, options.inject.as_ref(), rank, world));
        let hello = Hello {
            schema: SCHEMA,
            run_id: line.run_id.clone(),
            rank,
            world,
            host: tpgate_base::host::name(),
            device: sink.device(&device.id),
            backend: device.backend.clone(),
            collective: device.reducer().unwrap_or(&staged).name().to_owned(),
            why: device.why.clone(),
            facts,
        };
        log::info!("started host={:?} device={}", hello.host, hello.device);
        sink.record(Event::Hello(hello.clone()));

        let mut prepared = peers.together(|| suite::prepare(manifests, options, world), |_| ())?;
        share_obstacles(peers, &mut prepared)?;
        let agenda = Agenda {
            cases: std::mem::take(&mut prepared.planned),
            expected_world: options.world,
            tiered: options.tier.is_some(),
            share_gpu: options.share_gpu,
            skipped: options.skip.clone(),
        };
        sink.record(Event::Agenda(agenda.clone()));
        if !peers.agree("agenda", &(&agenda, device.id == DeviceId::NoGpu, &hello.backend))? {
            prepared.suites.clear();
        }
        Ok(Self { peers, options, hello, agenda, prepared, device, staged })
    }

    fn reducer(&self) -> &dyn Reducer {
        self.device.reducer().unwrap_or(&self.staged)
    }

    pub fn link(&self) -> Result<Vec<tpgate_evidence::Probe>> {
        let kernels = self.device.kernels(Numerics { precision: Precision::Fp32, exact: false })?;
        link::check(self.peers, self.reducer(), &*kernels)
    }

    /// Runs every case. An error refuses the run; the judge hears of all else through `sink`.
    pub fn run(&self, sink: &dyn Sink) -> Result<()> {
        let (peers, fault) = (self.peers, self.options.inject.as_ref());
        let sink = FaultySink::new(sink, fault, peers.rank, peers.world);
        let linked = !self.prepared.suites.is_empty()
            && peers
                .together(
                    || self.link().map(|probes| sink.record(Event::Link(probes))),
                    noted(&sink),
                )
                .is_ok();
        let (mut fired, mut loaded, mut obstacle) = (sink.fired(), false, None);
        for suite in self.prepared.suites.iter().filter(|_| linked) {
            progress::update(|progress| progress.case = None);
            let injector = FaultInjector::new(fault, &suite.checkpoint, peers.rank, peers.world)?;
            match self.run_suite(suite, &sink, &injector) {
                Ok(()) => loaded = true,
                Err(error) => obstacle = obstacle.or(Some(error)),
            }
            fired |= injector.fired();
        }
        if let Some(error) = obstacle.filter(|_| !loaded) {
            return Err(error);
        }
        sink.record(Event::Done {});
        let fired = peers.all_gather("fired", &fired)?.contains(&true);
        match fault.filter(|_| !fired && linked) {
            Some(fault) => Err(anyhow!(
                "--inject {} changed nothing in these cases, so a pass would mean nothing; check \
                 that the model has what it applies to and that the prompt reaches its chunk",
                fault.spec
            )),
            None => Ok(()),
        }
    }

    /// An error means that the model could not be loaded.
    fn run_suite(&self, suite: &Suite, sink: &FaultySink, injector: &FaultInjector) -> Result<()> {
        let failed = noted(sink);
        let engine = self.peers.together(|| self.engine(suite), failed)?;
        sink.record(Event::Model(engine.record.clone().into()));
        let load = || {
            if !self.peers.agree("setup", &engine.record.setup)? {
                return Ok(None);
            }
            let loaded = engine.load(self.peers.rank, injector, |_| true)?;
            self.weigh(&engine, &loaded)?
                .into_iter()
                .for_each(|record| sink.record(Event::Weights(record)));
            Ok(Some(loaded))
        };
        let loaded = self.peers.together(load, failed);
        for case in &suite.cases {
            self.run_case(
                &engine,
                loaded.as_ref().ok().and_then(Option::as_ref),
                case,
                sink,
                injector,
                true,
            );
        }
        loaded.map(drop)
    }

    pub fn engine<'s>(&self, suite: &'s Suite) -> Result<Engine<'s>> {
        let (checkpoint, numerics) = (&suite.checkpoint, suite.numerics);
        let witness: Option<Box<dyn Kernels>> = match self.options.reference {
            ReferenceDevice::Cpu if self.device.backend != Backend::Cpu => {
                Some(self.device.cpu(numerics))
            }
            ReferenceDevice::Plain => Some(Box::new(Plain(numerics))),
            _ => None,
        };
        let with_head = suite.cases.iter().any(|case| case.settings.task != Task::Embedding);
        let sites = checkpoint.config.sites(with_head);
        let record = ModelRecord {
            suite: suite.index,
            model: suite.model.clone(),
            revision: checkpoint.revision().map(str::to_owned),
            setup: Setup {
                config: checkpoint.config.fields()?,
                numerics,
                backend: self.device.backend.clone(),
                same_kernels: witness.is_none(),
                sites,
            },
            notes: suite.notes.clone(),
        };
        let (kernels, weights) =
            (self.device.kernels(numerics)?, Stored(checkpoint, numerics.precision));
        Ok(Engine { suite, kernels, witness, weights, record })
    }

    /// The evidence for the `weights` check, unless that is skipped.
    pub fn weigh(&self, engine: &Engine, loaded: &LoadedWeights) -> Result<Option<WeightsRecord>> {
        let (kernels, checkpoint) = (&*engine.kernels, &engine.suite.checkpoint);
        let reference =
            Reference { kernels, checkpoint, weights: &engine.weights, world: self.peers.world };
        let wanted = !self.agenda.skipped.contains(&Check::Weights);
        wanted.then(|| audit::weights::record(self.peers, kernels, &reference, loaded)).transpose()
    }

    /// Records a case and, given a shard, runs it. Only a `public` one prints receipts and keeps files.
    pub fn run_case(
        &self,
        engine: &Engine,
        loaded: Option<&LoadedWeights>,
        case: &CaseRecord,
        sink: &FaultySink,
        injector: &FaultInjector,
        public: bool,
    ) {
        let (peers, suite, mut case) = (self.peers, engine.suite, case.clone());
        injector.prompt(&mut case.prompt);
        progress::update(|progress| {
            (progress.case, progress.site) = (Some(case.name.clone()), None)
        });
        log::info!("running case={:?} tokens={}", case.name, case.prompt.len());
        sink.record(Event::Case(case.clone().into()));
        let work = || {
            // Unequal prompts would not even make the same all-reduces.
            let alike = peers.agree("case", &(&case.prompt, &case.settings))?;
            let Some(loaded) = loaded.filter(|_| alike) else { return Ok(()) };
            let (kernels, checkpoint) = (&*engine.kernels, &suite.checkpoint);
            let witness = engine.witness.as_deref().unwrap_or(kernels);
            let doubtful = Faulty((witness, Side::Reference), injector);
            let witness = if injector.spoils_reference() { &doubtful } else { witness };
            let auditor = Auditor {
                peers,
                sink,
                kernels,
                collective: &Guarded { peers, reducer: self.reducer() },
                model: &Model::new(kernels, checkpoint, suite.plan.share(peers.rank), loaded)?,
                reference: Reference {
                    kernels: witness,
                    checkpoint,
                    weights: &engine.weights,
                    world: peers.world,
                },
                setup: &engine.record.setup,
                skipped: &self.agenda.skipped,
                captured: false.into(),
                trace_tokens: if public { self.options.trace_tokens } else { 0 },
            };
            let runner = CaseRunner {
                auditor: &auditor,
                injector,
                tokenizer: &*self.prepared.tokenizers.of(checkpoint)?,
                seat: (&self.hello.host, &sink.device(&self.hello.device)),
                print_receipts: public && !sink.is_silent(),
                save_logits: public && self.options.save_logits && peers.rank == Rank(0),
            };
            (0..case.settings.runs).try_for_each(|run| runner.run(&case, run))
        };
        let ended = peers.together(work, noted(sink));
        if let Some(OutOfStep(calls)) = ended.err().and_then(|error| error.downcast().ok()) {
            sink.record(Event::OutOfStep(calls));
        }
        sink.record(Event::CaseEnd {});
    }
}

impl Engine<'_> {
    /// Loads a rank's cuts of the tensors whose names are `wanted`.
    pub fn load(
        &self,
        rank: Rank,
        injector: &FaultInjector,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<LoadedWeights> {
        let (checkpoint, share) = (&self.suite.checkpoint, self.suite.plan.share(rank));
        let (weights, specs) = (
            Faulty(&self.weights as &dyn Weights, injector),
            checkpoint.layout.all(&checkpoint.config),
        );
        LoadedWeights::load(&*self.kernels, &weights, &specs, |spec| {
            share.cut(&checkpoint.config, spec).filter(|_| wanted(&spec.name))
        })
    }
}

/// Records a rank's own error as evidence.
fn noted(sink: &dyn Sink) -> impl Fn(&anyhow::Error) + Copy {
    move |error| sink.record(Event::Runtime(format!("{error:#}")))
}

/// A model that one rank cannot open is run by none.
fn share_obstacles(peers: &Peers, prepared: &mut Prepared) -> Result<()> {
    let all = peers.all_gather("obstacles", &prepared.obstacles)?;
    let mut first = None;
    for (index, case) in prepared.planned.iter_mut().enumerate() {
        let met = Rank::all(peers.world)
            .filter_map(|rank| Some((rank, all[rank.0].get(index)?.as_ref()?)));
        let (ranks, reasons): (Vec<Rank>, Vec<&Refusal>) = met.unzip();
        let Some(&why) = reasons.first() else { continue };
        prepared.suites.retain(|suite| suite.index != case.suite);
        // What a family allows is a model that cannot be had, and not a broken host.
        if ranks.len() < peers.world {
            case.excuse = None;
        }
        let why = match ranks.len() < peers.world {
            true => why.prefixed(&format!("{}: ", text::ranks(&ranks))),
            false => why.clone(),
        };
        case.cannot_run = Some(why.message.clone());
        first.get_or_insert(why);
    }
    first.filter(|_| prepared.suites.is_empty()).map_or(Ok(()), |why| Err(why.into()))
}
