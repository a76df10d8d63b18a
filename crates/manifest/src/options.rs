//! The flags of `run`, which the built-in suite, `controls` and the launcher share.

use std::{path::PathBuf, time::Duration};

use tpgate_evidence::Check;
use tpgate_numerics::precision::Precision;

use crate::{Tier, fault::Fault};

#[derive(Clone, Copy, Debug, PartialEq, Default, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum BackendChoice {
    /// CUDA where every rank has a GPU of its own, and the CPU where there is no GPU
    #[default]
    Auto,
    Cpu,
    /// CUDA, with no fallback to the CPU
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum CacheType {
    /// That of the computation
    Auto,
    /// e4m3, with the checkpoint's scales if it has any
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

/// Where the parity reference runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum ReferenceDevice {
    /// On the rank's own device
    #[default]
    Device,
    /// On the CPU, as an independent check on a GPU
    Cpu,
    /// With the plain kernels, which are slow and share no code with the fast ones
    Plain,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The checkpoint, in place of the manifest's. ID@REVISION pins a hub model
    #[arg(long, value_name = "DIR|HUB_ID")]
    pub model: Option<String>,
    /// Run one case, named `prompt`, without a manifest
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Put --prompt through the checkpoint's chat template
    #[arg(long, requires = "prompt")]
    pub chat: bool,
    /// The maximum number of tokens to generate [default: the case's, or 20]
    #[arg(long, value_name = "N", value_parser = count(1_000_000))]
    pub max_new_tokens: Option<usize>,
    /// Run only this case; may be repeated
    #[arg(long, value_name = "NAME")]
    pub case: Vec<String>,
    /// Run only this tier, and fail any case that has no golden or expected tokens for its prompt
    #[arg(long, ignore_case = true)]
    pub tier: Option<Tier>,
    /// What to compute on; cuda never falls back
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub backend: BackendChoice,
    /// Let several ranks use one GPU
    #[arg(long)]
    pub share_gpu: bool,
    /// fp32, bf16 or fp16, in place of the manifest's
    #[arg(long)]
    pub precision: Option<Precision>,
    /// The type in which the blocks' partials are summed: fp32, bf16 or fp16
    #[arg(long, value_name = "PRECISION", default_value = "fp32")]
    pub reduce_precision: Precision,
    /// Give each rank whole experts and send tokens to them, in place of splitting every expert
    #[arg(long)]
    pub expert_parallel: bool,
    /// Quantise each projection's input as the checkpoint says that an engine should
    #[arg(long, conflicts_with = "exact")]
    pub quantize_activations: bool,
    /// The type of the KV cache, if it is not that of the computation
    #[arg(long, ignore_case = true, default_value = "auto", hide_default_value = true)]
    pub kv_cache_dtype: CacheType,
    /// Tokens per prefill chunk, in place of the manifest's
    #[arg(long, value_name = "N", value_parser = count(1 << 24))]
    pub chunk: Option<usize>,
    /// The world size to expect, in place of the manifest's
    #[arg(long, value_name = "N", value_parser = count(tpgate_base::ids::MAX_RANKS))]
    pub world: Option<usize>,
    /// How long a rank may go without progress before the run fails
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    pub timeout: Duration,
    /// Make the logits bit-identical at every world size and chunk size
    #[arg(long)]
    pub exact: bool,
    /// Inject a fault, such as scale:rank=2,layer=1,op=mlp,by=1.05
    #[arg(long, value_name = "SPEC")]
    pub inject: Option<Fault>,
    /// The run folder [default: runs/<time>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Also write <case>.logits.safetensors to the run folder
    #[arg(long)]
    pub save_logits: bool,
    /// Where the parity reference runs
    #[arg(long, ignore_case = true, default_value = "device")]
    pub reference: ReferenceDevice,
    /// Skip the weights, collective or parity check; the verdict records this
    #[arg(long, value_name = "CHECK,…", value_delimiter = ',', value_parser = skippable)]
    pub skip: Vec<Check>,
    /// How many leading tokens of each case to record for `tpgate diff`
    #[arg(long, value_name = "N", default_value = "512")]
    pub trace_tokens: usize,
    /// After the cases, keep checking fresh seeded prompts for this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with = "skip")]
    pub duration: Option<Duration>,
    /// Check every collective and type, with messages up to this size, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = link_bytes)]
    pub link_max_bytes: Option<usize>,
    /// Each rank's GPU, as its index among those that the rank sees [default: the first that is free]
    #[arg(long, value_name = "INDEX,…", value_delimiter = ',')]
    pub devices: Vec<usize>,
}

#[derive(clap::Args)]
pub struct Cases {
    /// Manifests, or folders of them [default: the built-in suite]
    #[arg(value_name = "MANIFEST")]
    pub manifests: Vec<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

pub fn count(max: usize) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=max as u64).into()
}

/// Parses a timeout. It must last at least a few heartbeats, or every rank would look dead.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let timeout = tpgate_base::duration::parse(text).filter(|time| time.as_millis() >= 500);
    timeout.ok_or("give a number of seconds, at least 0.5, or a time such as 2m")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = tpgate_base::duration::parse(text).filter(|time| !time.is_zero());
    time.ok_or("give a time above 0, such as 90s, 10m or 1.5h")
}

/// MPI counts elements in 32 bits, which sets the limit.
fn link_bytes(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<bytesize::ByteSize>().ok().filter(|size| size.as_u64() <= 2 << 30);
    size.map(|size| size.as_u64() as usize).ok_or("give a size of at most 2GiB, such as 256MiB")
}

fn skippable(name: &str) -> Result<Check, &'static str> {
    let known = [Check::Weights, Check::Collective, Check::Parity];
    known
        .into_iter()
        .find(|check| check.to_string() == name)
        .ok_or("only weights, collective and parity can be skipped")
}
