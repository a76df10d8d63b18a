//! The steps of a run that all ranks take together: opening devices, agreeing on the cases,
//! checking the links, loading each model and running its cases.

use std::{
    cell::{Cell, OnceCell},
    collections::BTreeMap,
    path::PathBuf,
};

use anyhow::{Result, anyhow, ensure};
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site},
    progress,
    refusal::{Refusal, RefusalKind, RefuseAs},
    text,
};
use tpgate_checker::{ranks::CheckAssignment, reference::Reference};
use tpgate_collector::CollectorClient;
use tpgate_evidence::{
    Agenda, Backend, CaseRecord, Check, DeviceId, Event, Hello, ModelRecord, ProbeCall, SCHEMA,
    Setup, Sink, Task, WeightsRecord,
};
use tpgate_kernels::{Kernels, plain::Plain};
use tpgate_manifest::options::{Options, ReferenceDevice};
use tpgate_model::{CheckpointWeights, LoadedWeights, Model, WeightSource};
use tpgate_numerics::precision::{Numerics, Precision};

use super::{
    cores,
    device::Device,
    generate::CaseRunner,
    soak::Soak,
    suite::{self, Prepared, Suite, TokenizerCache},
};
use crate::{
    check::{
        Checks,
        checker_weights::{self, CheckerWeights, Keep},
        weights::WeightChecker,
    },
    comm::{CheckedCollective, HostReducer, OutOfStep, Peers, ProcessGroup, link::Link},
    fault::{FaultInjector, Faulty, FaultySink, KernelUse},
};

/// One rank's state for a whole run.
pub struct Job<'a> {
    pub peers: &'a Peers<'a>,
    pub options: &'a Options,
    pub hello: Hello,
    pub agenda: Agenda,
    pub prepared: Prepared,
    /// What this rank has given to the model's collective calls.
    pub(crate) collective_bytes: Cell<usize>,
    device: Device,
}

/// The kernels and the weight source that a rank uses for one model.
pub struct Engine<'a> {
    suite: &'a Suite,
    kernels: Box<dyn Kernels>,
    /// The reference's kernels, if they are not the model's own.
    reference_kernels: Option<Box<dyn Kernels>>,
    /// What each rank checks.
    assignments: Vec<BTreeMap<Site, CheckAssignment>>,
    /// It is set once the rank's own shard is loaded.
    checker_weights: OnceCell<CheckerWeights>,
    pub record: ModelRecord,
}

impl<'a> Job<'a> {
    pub fn open(
        peers: &'a Peers<'a>,
        client: &CollectorClient,
        manifests: &[PathBuf],
        options: &'a Options,
        differing_flags: impl Iterator<Item = (String, String)>,
        tokenizers: TokenizerCache,
    ) -> Result<Self> {
        let (rank, world) = (peers.rank, peers.world);
        let mut facts = tpgate_base::host::facts();
        facts.extend(program_fact(peers)?.into_iter().chain(differing_flags));
        let open = || {
            let fault_rank =
                options.inject.as_ref().and_then(|fault| fault.rank).unwrap_or_default();
            ensure!(
                fault_rank.0 < world,
                "--inject names rank {fault_rank}, and the ranks are 0 to {}",
                world - 1
            );
            ensure!(
                !options.exact || options.reduce_precision == Precision::Fp32,
                "--exact sums in fixed point, and --reduce-precision {} in floats; leave one out",
                options.reduce_precision
            );
            ensure!(
                [0, world].contains(&options.devices.len()),
                "--devices lists {} GPUs for {world} ranks; give one index for each rank",
                options.devices.len()
            );
            let cores = cores::for_rank(peers)?;
            facts.extend([
                ("threads".to_owned(), cores.threads().to_string()),
                ("mpi".to_owned(), peers.transport.library()),
            ]);
            Device::open(peers, cores, options).refuse_as(RefusalKind::Environment)
        };
        let device = peers.run_collectively(open, |_| ())?;
        client.on_failure(device.post_mortem());
        facts.extend(device.facts.clone());
        let sink = FaultySink::new(client, options.inject.as_ref(), rank, world);
        let hello = Hello {
            schema: SCHEMA,
            run_id: client.run_id.clone(),
            rank,
            world,
            host: tpgate_base::host::name(),
            device: sink.device(&device.id),
            backend: device.backend.clone(),
            collective: if device.reducer().is_some() { "nccl" } else { "mpi" }.to_owned(),
            why: device.why.clone(),
            facts,
        };
        tracing::info!(host = ?hello.host, device = %hello.device, "started");
        sink.record(Event::Hello(hello.clone()));

        // All ranks go by rank 0's clock, since a chat template may print the date.
        let now = peers.all_gather("time", &tpgate_checkpoint::now().to_string())?[0].parse()?;
        let mut prepared = peers.run_collectively(
            || suite::prepare(manifests, options, world, now, tokenizers),
            |_| (),
        )?;
        exchange_refusals(peers, &mut prepared)?;
        let agenda = Agenda {
            cases: std::mem::take(&mut prepared.planned),
            expected_world: options.world,
            tiered: options.tier.is_some(),
            share_gpu: options.share_gpu,
            skipped: options.skip.clone(),
            soak_seconds: options.duration.map(|time| time.as_secs_f64()),
            link_max_bytes: options.link_max_bytes,
        };
        sink.record(Event::Agenda(agenda.clone()));
        if !peers.all_equal("agenda", &(&agenda, device.id == DeviceId::NoGpu, &hello.backend))? {
            prepared.suites.clear();
        }
        let collective_bytes = Cell::default();
        Ok(Self { peers, options, hello, agenda, prepared, collective_bytes, device })
    }

    fn host_reducer(&self, kernels: &'a dyn Kernels, group: ProcessGroup) -> HostReducer<'a> {
        HostReducer { transport: self.peers.transport, kernels, group }
    }

    pub fn check_links(&self) -> Result<Vec<tpgate_evidence::Probe>> {
        let kernels = self.device.kernels(Numerics { precision: Precision::Fp32, exact: false })?;
        let Options { reduce_precision, expert_parallel, exact, link_max_bytes, timeout, .. } =
            *self.options;
        let calls = match link_max_bytes {
            Some(_) => ProbeCall::all(),
            None => ProbeCall::all_for(reduce_precision, expert_parallel, exact),
        };
        // A rank with other flags is named by the `weights` check, so it must not get out of step here.
        let wanted = self.peers.all_gather("link calls", &calls)?.concat();
        let calls = Vec::from_iter(ProbeCall::all().into_iter().filter(|it| wanted.contains(it)));
        let on_host = self.host_reducer(&*kernels, ProcessGroup::Bookkeeping);
        let reducer = self.device.reducer().unwrap_or(&on_host);
        Link { peers: self.peers, reducer, k: &*kernels }.check(&calls, link_max_bytes, timeout)
    }

    /// Runs every case. An error from here refuses the run. Any other failure is recorded
    /// as evidence for the judge.
    pub fn run(&self, client: &CollectorClient) -> Result<()> {
        let (peers, fault) = (self.peers, self.options.inject.as_ref());
        let (sink, soak) =
            (FaultySink::new(client, fault, peers.rank, peers.world), Soak::new(self, client));
        let trust_device =
            || self.device.fault.as_ref().map_or(Ok(()), |why| Err(anyhow!("{why}")));
        let check_links = || self.check_links().map(|probes| sink.record(Event::Link(probes)));
        let links_checked = !self.prepared.suites.is_empty()
            && (self.device.backend == Backend::Cpu
                || peers.run_collectively(trust_device, record_error(&sink)).is_ok())
            && peers.run_collectively(check_links, record_error(&sink)).is_ok();
        let (mut fired, mut loaded, mut load_error) = (sink.fired(), false, None);
        for suite in self.prepared.suites.iter().filter(|_| links_checked) {
            progress::update(|progress| progress.case = None);
            let injector = suite.injector(fault, peers.rank);
            match self.run_suite(suite, &sink, &injector, &soak) {
                Ok(()) => loaded = true,
                Err(error) => load_error = load_error.or(Some(error)),
            }
            fired |= injector.fired();
        }
        if let Some(error) = load_error.filter(|_| !loaded) {
            return Err(error);
        }
        sink.record(Event::Done { order: None });
        let fired = peers.all_gather("fired", &fired)?.contains(&true);
        match fault.filter(|_| !fired && links_checked) {
            Some(fault) => Err(anyhow!(
                "--inject {} changed nothing in these cases, so a pass would mean nothing; check \
                 that the model has what it applies to and that the prompt reaches its chunk",
                fault.spec
            )),
            None => Ok(()),
        }
    }

    /// Loads one suite's model and runs its cases. An error means that the model could not be
    /// loaded.
    fn run_suite(
        &self,
        suite: &Suite,
        sink: &FaultySink,
        injector: &FaultInjector,
        soak: &Soak,
    ) -> Result<()> {
        let failed = record_error(sink);
        let engine = self.peers.run_collectively(|| self.engine(suite), failed)?;
        sink.record(Event::Model(engine.record.clone().into()));
        let load = || {
            if !self.peers.all_equal("setup", &engine.record.setup)? {
                return Ok(None);
            }
            let loaded = engine.load(self.peers.rank, injector, |_| true)?;
            self.digest_weights(&engine, &loaded)?
                .into_iter()
                .for_each(|record| sink.record(Event::Weights(record)));
            Ok(Some(loaded))
        };
        let loaded = self.peers.run_collectively(load, failed);
        let weights = loaded.as_ref().ok().and_then(Option::as_ref);
        for case in &suite.cases {
            self.run_case(&engine, weights, case, sink, injector, true);
        }
        if weights.is_some() {
            soak.run(suite, sink, |case| {
                self.run_case(&engine, weights, case, sink, injector, false)
            });
        }
        loaded.map(drop)
    }

    pub fn engine<'s>(&self, suite: &'s Suite) -> Result<Engine<'s>> {
        let (checkpoint, numerics) = (&suite.checkpoint, suite.numerics);
        let reference_kernels: Option<Box<dyn Kernels>> = match self.options.reference {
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
                same_kernels: reference_kernels.is_none(),
                sites,
                cases: self.agenda.most_cases(),
                sketch_key: Digest::of(self.hello.run_id.to_string().as_bytes()),
                expert_parallel: suite.plan.parallelism.expert_parallel,
                reduce_precision: self.options.reduce_precision,
                quantizing: suite.quantizing,
                sum_order_varies: self.device.sum_order_varies && !numerics.exact,
            },
            notes: suite.notes.iter().chain(&self.device.note).cloned().collect(),
            parity_unchecked: None,
        };
        let (all_sites, world) = (checkpoint.config.sites(true), self.peers.world);
        let assignments = Rank::all(world).map(|it| CheckAssignment::all(it, &all_sites, world));
        Ok(Engine {
            assignments: assignments.collect(),
            suite,
            kernels: self.device.kernels(numerics)?,
            reference_kernels,
            checker_weights: OnceCell::new(),
            record,
        })
    }

    /// Reads the weights that this rank needs as a checker. Returns the evidence for the `weights` check,
    /// or `None` if that check is skipped.
    pub fn digest_weights(
        &self,
        engine: &Engine,
        loaded: &LoadedWeights,
    ) -> Result<Option<WeightsRecord>> {
        let (peers, reference) = (self.peers, &engine.reference());
        let is_checking = |check| !self.agenda.skipped.contains(&check);
        let keep = match (self.options.reference, &self.device.backend) {
            _ if !is_checking(Check::Parity) || engine.checker_weights.get().is_some() => {
                Keep::Nothing
            }
            (ReferenceDevice::Plain, _) => Keep::OnHost,
            (ReferenceDevice::Cpu, _) | (_, Backend::Cpu) => Keep::Loaded,
            _ => Keep::OnHost,
        };
        let (own, sites) = (&engine.assignments[peers.rank.0], &engine.record.setup.sites);
        let (kept, checked) =
            checker_weights::read(peers, reference, own, sites, keep, is_checking(Check::Weights))?;
        engine.checker_weights.get_or_init(|| kept);
        let checker = WeightChecker { peers, kernels: &*engine.kernels, reference, loaded };
        checked.map(|checked| checker.record(checked)).transpose()
    }

    /// Records a case, and runs it if the weights are loaded. Receipts are printed, and traces and
    /// logits are saved, only if `with_artifacts` is set.
    pub fn run_case(
        &self,
        engine: &Engine,
        loaded: Option<&LoadedWeights>,
        case: &CaseRecord,
        sink: &FaultySink,
        injector: &FaultInjector,
        with_artifacts: bool,
    ) {
        let (peers, suite, mut case) = (self.peers, engine.suite, case.clone());
        injector.corrupt_prompt(&mut case.prompt);
        progress::update(|progress| {
            (progress.case, progress.site) = (Some(case.name.clone()), None)
        });
        let _span = tracing::error_span!("run", case = ?case.name).entered();
        tracing::info!(tokens = case.prompt.len(), "running");
        sink.record(Event::Case(case.clone().into()));
        let work = || {
            // Ranks with different prompts would not make the same all-reduces, so they do not run
            // the case.
            let same_case = peers.all_equal("case", &(&case.prompt, &case.settings))?;
            let Some(loaded) = loaded.filter(|_| same_case) else { return Ok(()) };
            let (kernels, checkpoint) = (&*engine.kernels, &suite.checkpoint);
            let mut reference = engine.reference();
            let mut checker_weights = engine.checker_weights.get_or_init(CheckerWeights::default);
            let faulty_kernels = Faulty((reference.kernels, KernelUse::Reference), injector);
            let nothing_kept = checker_weights.without_weights();
            // A fault in the reference must be there from the moment that its weights are loaded.
            if injector.affects_reference() {
                (reference.kernels, checker_weights) = (&faulty_kernels, &nothing_kept);
            }
            let on_host = self.host_reducer(kernels, ProcessGroup::Model);
            let checks = Checks {
                checker_weights,
                assignments: &engine.assignments,
                peers,
                sink,
                kernels,
                collective: &CheckedCollective {
                    peers,
                    reducer: self.device.reducer().unwrap_or(&on_host),
                    setup: &engine.record.setup,
                    bytes: &self.collective_bytes,
                },
                model: &Model::new(kernels, checkpoint, &suite.plan, peers.rank, loaded)?,
                reference,
                setup: &engine.record.setup,
                skipped: &self.agenda.skipped,
                captured: false.into(),
                trace_tokens: if with_artifacts { self.options.trace_tokens } else { 0 },
            };
            let runner = CaseRunner {
                checks: &checks,
                injector,
                tokenizer: &*self.prepared.tokenizers.get(checkpoint)?,
                location: (&self.hello.host, &sink.device(&self.hello.device)),
                print_receipts: with_artifacts && !sink.is_silent(),
                save_logits: with_artifacts && self.options.save_logits && peers.rank == Rank(0),
            };
            (0..case.settings.runs).try_for_each(|run| runner.run(&case, run))
        };
        let ended = peers.run_collectively(work, record_error(sink));
        if let Some(OutOfStep(calls)) = ended.err().and_then(|error| error.downcast().ok()) {
            sink.record(Event::OutOfStep(calls));
        }
        sink.record(Event::CaseEnd {});
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        self.suite.checkpoint.tensors.release_all();
    }
}

impl Engine<'_> {
    fn reference(&self) -> Reference<'_> {
        let kernels = self.reference_kernels.as_deref().unwrap_or(&*self.kernels);
        let Suite { checkpoint, plan, .. } = self.suite;
        Reference { kernels, checkpoint, parallelism: plan.parallelism }
    }

    /// Loads a rank's slices of the tensors whose names `wanted` accepts.
    pub fn load(
        &self,
        rank: Rank,
        injector: &FaultInjector,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<LoadedWeights> {
        let (checkpoint, shard) = (&self.suite.checkpoint, self.suite.plan.shard(rank));
        let weights = CheckpointWeights(checkpoint, self.suite.numerics.precision);
        let weights = Faulty(&weights as &dyn WeightSource, injector);
        let specs = checkpoint.layout.all(&checkpoint.config);
        LoadedWeights::load(&*self.kernels, &weights, &specs, |spec| {
            shard.slice(&checkpoint.config, spec).filter(|_| wanted(&spec.name))
        })
    }
}

/// Identifies this rank's program. Of the ranks that run one file, only the first reads it.
fn program_fact(peers: &Peers) -> Result<Option<(String, String)>> {
    let own = tpgate_base::host::program_identity();
    let all = peers.all_gather("program files", &own)?;
    let first = all.iter().position(|it| own.is_some() && *it == own).unwrap_or(peers.rank.0);
    let program = (first == peers.rank.0).then(tpgate_base::host::program).flatten();
    let program = peers.all_gather("programs", &program)?.swap_remove(first);
    Ok(program.map(|program| (tpgate_base::host::PROGRAM.to_owned(), program)))
}

/// Returns a callback that records this rank's own error as evidence.
fn record_error(sink: &dyn Sink) -> impl Fn(&anyhow::Error) + Copy {
    move |error| sink.record(Event::Runtime(format!("{error:#}")))
}

/// Exchanges the ranks' reasons for not running cases, so that no rank runs a model that one of
/// them cannot open.
fn exchange_refusals(peers: &Peers, prepared: &mut Prepared) -> Result<()> {
    let all = peers.all_gather("refusals", &prepared.refusals)?;
    let mut first = None;
    for (index, case) in prepared.planned.iter_mut().enumerate() {
        let refused = Rank::all(peers.world)
            .filter_map(|rank| Some((rank, all[rank.0].get(index)?.as_ref()?)));
        let (ranks, reasons): (Vec<Rank>, Vec<&Refusal>) = refused.unzip();
        let Some(&why) = reasons.first() else { continue };
        prepared.suites.retain(|suite| suite.index != case.suite);
        // A family's `may_not_run` excuses only a model that every rank finds unsupported. It does
        // not excuse a damaged checkpoint, a failed download or a broken host.
        let unsupported = reasons.iter().filter(|why| why.kind == RefusalKind::Unsupported);
        if unsupported.count() < peers.world {
            case.excuse = None;
        }
        let why = match ranks.len() < peers.world {
            true => why.on_some_ranks(&text::ranks(&ranks)),
            false => why.clone(),
        };
        case.cannot_run = Some(why.message.clone());
        first.get_or_insert(why);
    }
    first.filter(|_| prepared.suites.is_empty()).map_or(Ok(()), |why| Err(why.into()))
}
