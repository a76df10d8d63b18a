//! `tpgate plan`: shows which heads, rows, experts and bytes each rank holds.

use std::{num::NonZeroUsize, ops::Range};

use anyhow::{Context, Result};
use serde::Serialize;
use tpgate_base::{exit::Exit, ids::Rank, text};
use tpgate_checkpoint::{
    Config,
    layout::Layout,
    plan::{Parallelism, Plan, ShardSpec},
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
    /// Give each rank whole experts, in place of splitting every expert
    #[arg(long)]
    expert_parallel: bool,
    /// Print JSON, in which a range excludes its `end`
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct RankShard<'a> {
    rank: Rank,
    #[serde(flatten)]
    shard: &'a ShardSpec,
    weight_bytes: usize,
}

pub fn run(args: Args) -> Result<Exit> {
    let (config, _) = tpgate_checkpoint::find_config(&args.model)?;
    let world = args.world.get();
    let expert_parallel = args.expert_parallel && config.moe.is_some();
    let plan = Plan::new(&config, Parallelism { world, expert_parallel }).context(args.model)?;
    let precision = config.dtype.unwrap_or(Precision::Bf16);
    let specs = Layout::usual(&config).all(&config);
    let rank_shard = |rank| {
        let shard = plan.shard(rank);
        let slices = specs.iter().filter_map(|spec| shard.slice(&config, spec));
        let elements: usize = slices.map(|slice| slice.row_count() * slice.cols.len()).sum();
        RankShard { rank, shard, weight_bytes: elements * precision.bytes() }
    };
    let ranks: Vec<RankShard> = Rank::all(world).map(rank_shard).collect();
    let whole = config.parameters() * precision.bytes();
    if args.json {
        let json = serde_json::json!({
            "schema": 1, "family": config.family, "world_size": world, "precision": precision,
            "expert_parallel": expert_parallel, "weight_bytes": whole, "ranks": ranks,
        });
        text::print(&format!("{json:#}"));
    } else {
        let (family, layers, whole) = (config.family, config.layers.len(), text::bytes(whole));
        text::print(&format!("{family}, {layers} layers, {whole} of weights in {precision}"));
        text::print(&table(&config, &ranks));
    }
    Ok(Exit::Passed)
}

fn table(config: &Config, ranks: &[RankShard]) -> String {
    type Column = (&'static str, fn(&ShardSpec) -> &Range<usize>);
    let mut columns: Vec<Column> = vec![
        ("query heads", |shard| &shard.attention.own),
        ("KV heads", |shard| &shard.attention.shared),
    ];
    if config.deltanet.is_some() {
        columns.push(("DeltaNet value heads", |shard| &shard.deltanet.own));
        columns.push(("DeltaNet key heads", |shard| &shard.deltanet.shared));
    }
    if config.intermediate_size > 0 {
        columns.push(("MLP rows", |shard| &shard.mlp));
    }
    if let Some(moe) = &config.moe {
        columns.push(("experts", |shard| &shard.moe.experts));
        columns.push(("expert rows", |shard| &shard.moe.rows));
        if moe.shared_width > 0 {
            columns.push(("shared expert rows", |shard| &shard.moe.shared_rows));
        }
    }
    columns.push(("vocabulary", |shard| &shard.vocab));
    let range_text = |range: &Range<usize>| match range.len() {
        0 => "none".to_owned(),
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    };
    let titles = columns.iter().map(|(title, _)| *title);
    let titles = ["rank"].into_iter().chain(titles).chain(["weights"]).map(String::from).collect();
    let row = |rank_shard: &RankShard| {
        let ranges = columns.iter().map(|(_, range)| range_text(range(rank_shard.shard)));
        let bytes = text::bytes(rank_shard.weight_bytes);
        [rank_shard.rank.to_string()].into_iter().chain(ranges).chain([bytes]).collect()
    };
    tpgate_base::table::render([titles].into_iter().chain(ranks.iter().map(row)))
}
