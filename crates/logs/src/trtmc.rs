//! Parses the lines in which TensorRT-Model-Connect reports on a prefill, apart from its receipt.

use std::sync::LazyLock;

use regex::Regex;
use tpgate_base::ids::TokenId;

use crate::log::Prefill;

pub enum Report {
    /// The tokens and the launches, from the older `qwen`, `qwen_moe` and `llama` runtimes.
    Batched(Prefill),
    /// The tokens alone, from the `qwen3_5` runtime.
    Timed(Prefill),
    /// The launches alone.
    Launches(usize),
    /// Every id that was fed.
    Ids(Vec<TokenId>),
}

static LINE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x) ^ (?:
          \[trtmc\] \x20 Batched \x20 prefill \x20 \( [^()]* \): \x20 (?<batched>[0-9]+) \x20 tokens \x20 in \x20
          (?: one \x20 call | (?<calls>[0-9]+) \x20 calls? \x20 \(max \x20 chunk=(?<limit>[0-9]+)\) )
        | \[trtmc-perf\] \x20 Prefill: \x20 (?<timed>[0-9]+) \x20 tokens, \x20 \S+ \x20 ms (?: \x20 \( [^()]* \) )?
        | \[trtmc\.engine_timing\] \x20 label="prefill_engine_plan:prefill" \x20 execute_ms=\S+ \x20
          launches=(?<launches>[0-9]+)
        | \[trtmc\.prefill_ids\] (?<ids> (?: \x20 [0-9]+ )+ ) ) $"#;
    Regex::new(pattern).unwrap()
});

pub fn read(text: &str) -> Option<Report> {
    let found = LINE.captures(text)?;
    let number = |name| found.name(name)?.as_str().parse::<usize>().ok();
    if let Some(ids) = found.name("ids") {
        let ids = ids.as_str().split_whitespace().map(|id| id.parse().ok().map(TokenId));
        return ids.collect::<Option<_>>().map(Report::Ids);
    }
    if let Some(tokens) = number("batched") {
        let launches = found.name("calls").map_or(Some(1), |_| number("calls"))?;
        // The line gives the limit on a chunk. The largest chunk that fits under it stands in for
        // the largest that was fed.
        let room = tokens.saturating_sub(launches.saturating_sub(1));
        let chunks = Some((launches, number("limit").unwrap_or(room).min(room)));
        return Some(Report::Batched(Prefill { tokens, chunks, tpgate: None }));
    }
    let timed = number("timed").map(|tokens| Prefill { tokens, chunks: None, tpgate: None });
    timed.map(Report::Timed).or(number("launches").map(Report::Launches))
}
