//! Turns one case of a manifest into its token ids, generation settings and expected outputs
//! (oracles).

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::{ids::TokenId, refusal::RefusalKind::Unsupported, text};
use tpgate_checkpoint::{Checkpoint, Tokenizer};
use tpgate_evidence::{CaseRecord, Oracle, Settings, Task, golden::Golden};
use tpgate_manifest::{Case, Manifest, options::Options};

use crate::tokenize::Tokenizing;

/// The most rows that a case's KV cache may have, and what sets that limit.
fn cache_limit(manifest: &Manifest, case: &Case, checkpoint: &Checkpoint) -> (usize, &'static str) {
    let config = &checkpoint.config;
    let own = match manifest.max_sequence_length {
        Some(rows) => (rows, "`max_sequence_length`"),
        None => (config.context_length(), "the model's `max_position_embeddings`"),
    };
    let Some(bytes) = case.trtmc.kv_cache_bytes else { return own };
    let precision = manifest.precision.unwrap_or_else(|| checkpoint.precision());
    own.min((bytes / config.kv_row_bytes(precision).max(1), "`kv_cache_size`"))
}

pub fn record(
    manifest: &Manifest,
    case: &Case,
    options: &Options,
    checkpoint: &Checkpoint,
    tokenizing: &Tokenizing,
    notes: &mut Vec<String>,
) -> Result<CaseRecord> {
    let (config, case_new_tokens) = (&checkpoint.config, case.new_tokens(manifest.task));
    let new = options.max_new_tokens.filter(|_| manifest.task != Task::Embedding);
    let new = new.unwrap_or(case_new_tokens);
    let (rows, limit) = cache_limit(manifest, case, checkpoint);
    // The built-in cases can run on any model, including one that has no chat template.
    let is_builtin = manifest.path.is_none() && options.prompt.is_none();
    let plain = Case { use_chat_template: Some(false), ..case.clone() };
    let case = if is_builtin && !tokenizing.tokenizer.can_chat() { &plain } else { case };
    let prompt = tokenizing.prompt(case, rows)?.with_context(|| {
        format!("the prompt is too long: its tokens do not fit in {rows} cache rows ({limit}); shorten it")
    })?;
    let (count, fed) = (prompt.len(), prompt.len() + new.saturating_sub(1));
    ensure!(
        fed <= rows,
        "the prompt is too long: {count} tokens and {new} new ones do not fit in {rows} cache rows \
         ({limit}); shorten it or lower `max_new_tokens`"
    );
    if let Some((most, key)) = config.context_limit.filter(|&(most, _)| fed > most) {
        bail!(Unsupported.because(format!(
            "{count} tokens and {new} new ones reach beyond position {most}, where the config's {key} \
             takes effect, which is not implemented; shorten the prompt"
        )));
    }
    if let Some(id) = prompt.iter().find(|id| id.index() >= config.vocab_size) {
        let (source, advice) = match case.prompt_token_ids {
            Some(_) => ("`prompt_token_ids`".to_owned(), "they are"),
            None => (checkpoint.source.label("tokenizer.json"), "it is"),
        };
        bail!(
            "{source} gives id {id}, and `vocab_size` is {}; check that {advice} this checkpoint's",
            config.vocab_size
        );
    }
    // The cache gets the rows that rope scaling adds only if the case needs them.
    let usual = manifest.max_sequence_length.unwrap_or(config.max_position_embeddings);
    let settings = Settings {
        task: manifest.task,
        chunk: options.chunk.unwrap_or(manifest.chunk(case)),
        kv_rows: if fed <= usual { rows.min(usual) } else { rows },
        max_new_tokens: new,
        sampling: case.sampling(),
        repetition_penalty: case.repetition_penalty.unwrap_or(1.0),
        seed: case.seed.unwrap_or(0),
        runs: case.determinism_reruns + 1,
        eos: checkpoint.eos.clone(),
    };
    if case.trtmc.needs_golden && case.golden.is_none() {
        let what = "`require_answer_and_distance` needs a golden to measure the distance from";
        ensure!(options.tier.is_none(), "{what}, which --tier must check; make one");
        notes.push(format!("{}: {what}, so that is unchecked", case.name));
    }
    let mut oracle = case.oracle();
    let dropped = fit_oracles(&mut oracle, new, case_new_tokens);
    if dropped {
        let what = "--max-new-tokens cuts the output short of `expected_continuation_text`";
        ensure!(
            options.tier.is_none(),
            "{what}, which --tier must check; leave one of the flags out"
        );
        notes.push(format!("{}: {what}, so that is unchecked", case.name));
    }
    let golden_config_differences = match &oracle.golden {
        Some(golden) => differences_from(golden, checkpoint)?,
        None => Vec::new(),
    };
    let make_golden = manifest.path.as_ref().map(|path| {
        // A value that starts with a dash must be joined to its flag.
        let flag = |flag: &str, value: &String| match value.starts_with('-') {
            true => vec![format!("{flag}={value}")],
            false => vec![flag.to_owned(), value.clone()],
        };
        let own = ["tpgate", "golden", &path.to_string_lossy()].map(str::to_owned);
        let model = options.model.iter().flat_map(|model| flag("--model", model));
        text::shell_line(own.into_iter().chain(flag("--case", &case.name)).chain(model))
    });
    let pieces = pieces(tokenizing.tokenizer, &prompt, &oracle)?;
    Ok(CaseRecord {
        name: case.name.clone(),
        prompt,
        settings,
        oracle,
        pieces,
        make_golden,
        golden_config_differences,
        bare_prompt_tokens: tokenizing.bare_count(case)?,
    })
}

/// Adapts the oracles to a run of `new` tokens, where the case asks for `asked`. Returns whether the
/// expected text had to be dropped.
fn fit_oracles(oracle: &mut Oracle, new: usize, asked: usize) -> bool {
    oracle.new_tokens = oracle.new_tokens.map(|count| count.min(new)).filter(|_| new <= asked);
    if new >= asked {
        let ended_early =
            oracle.continuation_token_ids.as_ref().is_some_and(|ids| ids.len() < asked);
        oracle.only_start = new > asked && !ended_early;
        return false;
    }
    oracle.continuation_token_ids.iter_mut().for_each(|ids| ids.truncate(new));
    oracle.golden.iter_mut().for_each(|golden| golden.steps.truncate(new));
    oracle.continuation_text.take().is_some()
}

/// Describes how the checkpoint's settings differ from those that the golden was made with.
fn differences_from(golden: &Golden, checkpoint: &Checkpoint) -> Result<Vec<String>> {
    let Some(pinned) = &golden.config else { return Ok(Vec::new()) };
    let (_, own) = tpgate_checkpoint::read_config(&checkpoint.source)?;
    let mut differences = tpgate_checkpoint::config_differences(&own, &pinned.0);
    let as_set = |ids: &[TokenId]| ids.iter().map(|id| id.0).collect::<BTreeSet<_>>();
    let (own, pinned) = (as_set(&checkpoint.eos), golden.eos_token_ids.as_deref().map(as_set));
    if let Some(pinned) = pinned.filter(|pinned| *pinned != own) {
        let [own, pinned] = [own, pinned].map(Vec::from_iter);
        differences.push(format!("`eos_token_id` is {own:?} and not {pinned:?}"));
    }
    Ok(differences)
}

/// Returns the text of each token that is in the prompt or that the oracles expect.
fn pieces(
    tokenizer: &Tokenizer,
    prompt: &[TokenId],
    oracle: &Oracle,
) -> Result<Vec<(TokenId, String)>> {
    let expected = oracle.prompts().flat_map(|(_, ids)| ids);
    let steps = oracle.golden.iter().flat_map(|golden| &golden.steps).map(|step| &step.token);
    let ids: BTreeSet<TokenId> = prompt.iter().chain(expected).chain(steps).copied().collect();
    ids.into_iter().map(|id| Ok((id, tokenizer.decode(&[id], false)?))).collect()
}
