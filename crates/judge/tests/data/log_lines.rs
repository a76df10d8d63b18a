//! Lines as an engine prints them under Open MPI's `--tag-output`, and a way to judge them.

use serde_json::json;
use tempfile::TempDir;
use tpgate_evidence::Oracle;
use tpgate_judge::{
    logs::{self, Expected, Generation},
    verdict::Verdict,
};
use tpgate_logs::log::Log;
use tpgate_numerics::precision::Precision;

pub const ALL: &[usize] = &[0, 1, 2, 3];

pub fn stderr(ranks: &[usize], text: &str) -> String {
    ranks.iter().map(|rank| format!("[1,{rank}]<stderr>:{text}\n")).collect()
}

/// A receipt from each of these ranks, for a prompt that was fed in one launch.
pub fn receipts(ranks: &[usize], tokens: usize) -> String {
    chunked_receipts(ranks, tokens, 1, tokens)
}

pub fn chunked_receipts(ranks: &[usize], tokens: usize, launches: usize, longest: usize) -> String {
    let counts = format!("tokens={tokens} launches={launches} max_chunk={longest}");
    stderr(ranks, &format!("[trtmc.prefill] {counts}"))
}

pub fn result(rank: usize, token_ids: &[u32], text: &str) -> String {
    format!("[1,{rank}]<stdout>:{{\"token_ids\": {token_ids:?}, \"text\": {}}}\n", json!(text))
}

/// Four ranks, each of which must report a prompt of 20 tokens.
pub fn four_ranks() -> Expected {
    let oracle = Oracle { prompt_tokens: Some(20), ..Oracle::default() };
    Expected { world: 4, oracle, ..Expected::default() }
}

/// This many ranks, with nothing known of the prompt.
pub fn world(world: usize) -> Expected {
    Expected { world, ..Expected::default() }
}

/// Four ranks that generate greedily and in fp32.
pub fn generating(oracle: Oracle, max_new_tokens: usize) -> Expected {
    let precision = Some(Precision::Fp32);
    let generation = Generation { max_new_tokens, repeatable: true, runs: 1, precision };
    Expected { oracle, generation: Some(generation), ..world(4) }
}

/// Reads the bytes from a file named `ci.log`.
pub fn read(bytes: impl AsRef<[u8]>) -> Log {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("ci.log");
    std::fs::write(&path, bytes).unwrap();
    tpgate_logs::read(&[path]).unwrap()
}

pub fn judge(bytes: impl AsRef<[u8]>, expected: &Expected) -> Verdict {
    logs::judge(&read(bytes), expected)
}
