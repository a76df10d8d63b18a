//! `tpgate plan`: who holds which heads, rows and bytes.

use std::{num::NonZeroUsize, ops::Range};

use anyhow::{Context, Result};
use serde::Serialize;
use tpgate_base::{exit::Exit, ids::Rank, text};
use tpgate_checkpoint::{
    Config,
    layout::Layout,
    plan::{Plan, ShardSpec},
};
use tpgate_numerics::precision::Precision;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint's folder, a hub id or a config.json
    #[arg(long, value_name = "DIR|HUB_ID|FILE")]
    model: String,
    /// The number of ranks
    #[arg(long, value_name = "N")]
    world: NonZeroUsize,
    /// Print JSON, in which a range leaves out its `end`
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Holding<'a> {
    rank: Rank,
    #[serde(flatten)]
    share: &'a ShardSpec,
    weight_bytes: usize,
}

pub fn run(args: Args) -> Result<Exit> {
    let (config, _) = tpgate_checkpoint::find_config(&args.model)?;
    let world = args.world.get();
    let plan = Plan::new(&config, world).context(args.model)?;
    let precision = config.dtype.unwrap_or(Precision::Bf16);
    let specs = Layout::usual(&config).all(&config);
    let holding = |rank| {
        let share = plan.share(rank);
        let cuts = specs.iter().filter_map(|spec| share.cut(&config, spec));
        let elements: usize = cuts.map(|cut| cut.row_count() * cut.cols.len()).sum();
        Holding { rank, share, weight_bytes: elements * precision.bytes() }
    };
    let ranks: Vec<Holding> = Rank::all(world).map(holding).collect();
    let whole = config.parameters() * precision.bytes();
    if args.json {
        let json = serde_json::json!({
            "schema": 1, "family": config.family, "world_size": world, "precision": precision,
            "weight_bytes": whole, "ranks": ranks,
        });
        text::print(&format!("{json:#}"));
    } else {
        let (family, layers, whole) = (config.family, config.layer_types.len(), text::bytes(whole));
        text::print(&format!("{family}, {layers} layers, {whole} of weights in {precision}"));
        text::print(&table(&config, &ranks));
    }
    Ok(Exit::Passed)
}

fn table(config: &Config, ranks: &[Holding]) -> String {
    type Column = (&'static str, fn(&ShardSpec) -> &Range<usize>);
    let mut columns: Vec<Column> = vec![
        ("query heads", |share| &share.attention.own),
        ("KV heads", |share| &share.attention.shared),
    ];
    if config.deltanet.is_some() {
        columns.push(("DeltaNet value heads", |share| &share.deltanet.own));
        columns.push(("DeltaNet key heads", |share| &share.deltanet.shared));
    }
    columns.push(("MLP rows", |share| &share.mlp));
    columns.push(("vocabulary", |share| &share.vocab));
    let span = |range: &Range<usize>| match range.len() {
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    };
    let titles = columns.iter().map(|(title, _)| *title);
    let titles = ["rank"].into_iter().chain(titles).chain(["weights"]).map(String::from).collect();
    let row = |holding: &Holding| {
        let spans = columns.iter().map(|(_, range)| span(range(holding.share)));
        let bytes = text::bytes(holding.weight_bytes);
        [holding.rank.to_string()].into_iter().chain(spans).chain([bytes]).collect()
    };
    tpgate_base::table::render([titles].into_iter().chain(ranks.iter().map(row)))
}
