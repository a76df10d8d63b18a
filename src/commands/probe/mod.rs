//! `tpgate probe`: sends its own traffic to a running server, and judges the answers against the
//! checkpoint.

mod transformers;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser as Ranged;
use serde_json::Value;
use tpgate_base::{exit::Exit, ids::MAX_RANKS, text};
use tpgate_checker::endpoint::{Endpoint, Outside, Progress as Reporting};
use tpgate_checkpoint::{
    Checkpoint, Source,
    plan::{Parallelism, Plan},
};
use tpgate_evidence::probe::{ProbeRun, Round};
use tpgate_judge::verdict::Outcome;
use tpgate_manifest::{
    Manifest,
    options::{BackendChoice, CacheType, count, duration, seconds},
};
use tpgate_numerics::{
    precision::{Numerics, Precision},
    quantizer::Quantizing,
};
use tpgate_probe::{Client, DEFAULT_TOKENS, Described, Model, Served, Server, Traffic};

use self::transformers::Transformers;
use super::check::{create_out_folder, print_and_publish};
use crate::{
    device::ReferenceDevice,
    progress::Progress,
    workers::{self, Part},
};

#[derive(clap::Args)]
#[command(after_help = "A key for the server goes in TPGATE_API_KEY.")]
pub struct Args {
    /// The server's address, such as http://127.0.0.1:8000; it may end in /v1
    url: String,
    /// Manifests, or folders of them, whose cases are sent too
    #[arg(value_name = "MANIFEST")]
    manifests: Vec<PathBuf>,
    /// The checkpoint that it should be serving
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: String,
    /// Its tensor-parallel size, which lets a finding name a rank
    #[arg(long, value_name = "N", value_parser = count(MAX_RANKS))]
    world: Option<usize>,
    /// Its name for the model, if it has several
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,
    /// How many tokens to send and ask for; more find smaller faults
    #[arg(long, value_name = "N", default_value_t = DEFAULT_TOKENS, value_parser = Ranged::<usize>::new().range(1000..=1_000_000))]
    tokens: usize,
    /// Send that many again with new seeds, until this time has passed or a fault is found
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// It decides the prompts [default: a new one for each run]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most requests that are under way at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1024))]
    concurrency: usize,
    /// How long a reply may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "300", value_parser = seconds)]
    timeout: Duration,
    /// The precision that the server should compute in [default: the checkpoint's, and bf16 for fp32]
    #[arg(long, value_name = "fp32|bf16|fp16")]
    precision: Option<Precision>,
    /// The type of its KV cache [default: fp8 if the checkpoint has scales for that]
    #[arg(long, ignore_case = true)]
    kv_cache_dtype: Option<CacheType>,
    /// It leaves its activations unquantised, whatever the checkpoint says; that finds smaller faults
    #[arg(long)]
    unquantized_activations: bool,
    /// Leave out the slow part, which finds small faults and names their rank and layer
    #[arg(long)]
    no_directions: bool,
    /// Let transformers run the checkpoint's own Python code, if nothing else implements its family
    #[arg(long)]
    trust_remote_code: bool,
    /// The back end to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: BackendChoice,
    /// Write verdict.json, the reports and the answers to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Args {
    /// The command that sends the round of this seed again.
    fn reproduce(&self, seed: u64) -> String {
        let flags = [
            ("model", Some(self.model.clone())),
            ("world", self.world.map(|it| it.to_string())),
            ("served-model", self.served_model.clone()),
            ("precision", self.precision.map(|it| it.to_string())),
            ("kv-cache-dtype", self.kv_cache_dtype.map(|it| it.to_string())),
            ("tokens", Some(self.tokens.to_string())),
            ("concurrency", Some(self.concurrency.to_string())),
            ("seed", Some(seed.to_string())),
        ];
        let flags =
            flags.into_iter().filter_map(|(name, value)| Some([format!("--{name}"), value?]));
        let words = ["tpgate", "probe", &self.url].map(str::to_owned).into_iter();
        let manifests = self.manifests.iter().map(|it| it.display().to_string());
        let switches = [
            (self.no_directions, "--no-directions"),
            (self.trust_remote_code, "--trust-remote-code"),
            (self.unquantized_activations, "--unquantized-activations"),
        ];
        let switches = switches.into_iter().filter(|it| it.0).map(|it| it.1.to_owned());
        text::shell_line(words.chain(manifests).chain(flags.flatten()).chain(switches))
    }
}

pub fn run(args: Args) -> Result<Exit> {
    workers::run(args.backend, args.out.as_deref(), |part| match part.workers.rank {
        0 => lead(&args, part),
        _ => help(&args, part).map(|()| Exit::Passed),
    })
}

/// Only rank 0 talks to the server, and only it runs transformers.
fn help(args: &Args, part: Part) -> Result<()> {
    let source = Source::locate(&args.model, None)?;
    match tpgate_checkpoint::config_of_other_family(&source)? {
        Some(_) => part.workers.assigned::<()>().map(drop),
        None => with_own_model(args, part, source, |it| it.help()),
    }
}

fn lead(args: &Args, part: Part) -> Result<Exit> {
    let client = Client::new(&args.url, args.timeout)?;
    let manifests = match args.manifests.is_empty() {
        true => Vec::new(),
        false => tpgate_manifest::select(tpgate_manifest::load_all(&args.manifests)?, &[], None)?,
    };
    // The server is asked first, since a checkpoint may take long to download.
    let served = client.find_model(args.served_model.as_deref())?;
    let source = Source::locate(&args.model, None)?;
    match tpgate_checkpoint::config_of_other_family(&source)? {
        Some(config) => with_transformers(args, (client, served), &manifests, &source, &config),
        None => with_own_model(args, part, source, |endpoint| {
            let Endpoint { checkpoint, precision, world, .. } = endpoint;
            let (model, note) =
                (Model::new(Described::of(checkpoint)?)?, checkpoint.quantization_note());
            let measure = &mut |round: &mut Round, progress: Reporting| {
                Endpoint { progress, ..endpoint }.measure(round, !args.no_directions)
            };
            probe(
                args,
                (client, served),
                &manifests,
                Judging { model, precision, world, note, measure },
            )
        }),
    }
}

/// Servers compute in 16 bits unless they are told not to.
fn precision_of(args: &Args, stored: Precision) -> Precision {
    args.precision.unwrap_or(if stored == Precision::Fp32 { Precision::Bf16 } else { stored })
}

fn with_own_model<T>(
    args: &Args,
    mut part: Part,
    source: Source,
    work: impl FnOnce(Endpoint) -> Result<T>,
) -> Result<T> {
    let mut checkpoint = Checkpoint::open(source, true)?;
    // A server that rounds less than the checkpoint allows is only nearer to the reference.
    let allowed = checkpoint.says_to_quantize();
    let fp8_cache = args.kv_cache_dtype.map_or(allowed.fp8_cache, |it| it == CacheType::Fp8);
    let quantized_inputs = allowed.quantized_inputs && !args.unquantized_activations;
    checkpoint.quantize(Quantizing {
        quantized_inputs,
        fp8_cache,
        fp8_queries: fp8_cache,
        ..allowed
    })?;
    let parallelism = Parallelism { world: args.world.unwrap_or(1), expert_parallel: false };
    Plan::new(&checkpoint.config, parallelism).context("--world")?;
    let ReferenceDevice { device, cores } = part.device()?;
    let kernels = device.kernels(Numerics { precision: Precision::Fp32, exact: false })?;
    let endpoint = Endpoint {
        kernels: &*kernels,
        checkpoint: &checkpoint,
        precision: precision_of(args, checkpoint.precision()),
        world: args.world,
        in_parallel: cores > Some(1),
        workers: part.workers,
        progress: &|_, _, _| (),
    };
    endpoint.ensure_same_checkpoint()?;
    work(endpoint)
}

fn with_transformers(
    args: &Args,
    server: (Client, Served),
    manifests: &[Manifest],
    source: &Source,
    config: &Value,
) -> Result<Exit> {
    let family = text::printable(&config["model_type"].to_string());
    let why = format!(
        "{}: tpgate does not implement `model_type` {family}, so it needs transformers",
        source.label("config.json")
    );
    let may_use_gpu = args.backend != BackendChoice::Cpu;
    let mut child = Transformers::start(&args.model, args.trust_remote_code, may_use_gpu)
        .context(why.clone())?;
    let own = &child.described;
    ensure!(
        args.kv_cache_dtype != Some(CacheType::Fp8)
            && (!own.quantizes || args.unquantized_activations),
        "{why}, which cannot quantise activations or a cache as a server does; if this server quantises neither, pass --unquantized-activations"
    );
    let model = Model::new(Described {
        source,
        vocab_size: own.vocab_size,
        context: own.context.unwrap_or(usize::MAX),
        eos: tpgate_checkpoint::eos_tokens(source, config)?,
        config: config.to_string(),
    })?;
    let note = Some(format!(
        "the reference is transformers {}, since tpgate does not implement {family}; a finding can say where in a request a fault starts, but cannot name a layer or a rank",
        text::printable(&own.version)
    ));
    let precision = precision_of(args, own.precision);
    let measure = &mut |round: &mut Round, progress: Reporting| {
        Outside { model: &mut child, precision, progress }.measure(round)
    };
    probe(args, server, manifests, Judging { model, precision, world: None, note, measure })
}

/// What a server is judged by.
struct Judging<'a> {
    model: Model<'a>,
    precision: Precision,
    world: Option<usize>,
    note: Option<String>,
    measure: &'a mut dyn FnMut(&mut Round, Reporting) -> Result<()>,
}

fn probe(
    args: &Args,
    (client, served): (Client, Served),
    manifests: &[Manifest],
    judging: Judging,
) -> Result<Exit> {
    let (began, Judging { model, precision, world, note, measure }) = (Instant::now(), judging);
    let server = Server::meet(client, served, &model)?;
    let out = create_out_folder(args.out.as_deref())?;
    let notes = [Some(format!("judged against {}", args.model)), note, model.note()];
    let mut run = ProbeRun {
        url: args.url.clone(),
        served_model: server.served_model(),
        offered: server.offered(),
        facts: server.facts()?,
        world,
        precision,
        notes: notes.into_iter().flatten().collect(),
        ..ProbeRun::default()
    };
    let first_seed = args.seed.map_or_else(|| tpgate_probe::random().map(u64::from), Ok)?;
    for index in 0.. {
        let (seed, bar) = (first_seed.wrapping_add(index as u64), Progress::new());
        let progress = &|what: &str, done, steps| bar.show(what, done, steps);
        let planned = Traffic::plan(&server, seed, args.tokens, manifests)?;
        run.round = server.send(planned, args.concurrency, progress)?;
        // The rounds' shares of the chance of a false alarm add up to 1, however many there are.
        run.round.weight = if args.duration.is_some() { (index + 1) * (index + 2) } else { 1 };
        run.reproduce = args.reproduce(seed);
        measure(&mut run.round, progress)?;
        let has_time = args.duration.is_some_and(|it| began.elapsed() < it);
        if !has_time || tpgate_judge::probe::judge(&run).verdict != Outcome::Pass {
            break;
        }
        run.passed_before = [index + 1, run.passed_before[1] + run.round.tokens()];
    }
    let exit = print_and_publish(&tpgate_judge::probe::judge(&run), out.as_ref())?;
    out.map_or(Ok(exit), |out| run.write(&out.path).map(|()| exit))
}
