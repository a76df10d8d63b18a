//! Turns a tap's requests into the traces that `diff` compares.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Result, ensure};
use tpgate_base::ids::{Site, TokenId};
use tpgate_numerics::{SKETCH, precision::Numerics};

use super::{
    Arithmetic, Extent, Sampler, TapJournal, TensorName,
    layout::MAX_WIDTH,
    requests::{Partial, Request, follow},
};
use crate::{
    Real,
    trace::{Floats, Row, TopLogits},
    trace_journal::{Rows, Sequence, SiteTrace},
};

impl TapJournal {
    /// The largest logits that a row gave, if they were recorded.
    pub fn top_logits(&self, row: usize) -> Result<Option<TopLogits>> {
        let whole = |name| match self.width(Site::LOGITS, name, row) {
            Some(width) => self.whole_rows(Site::LOGITS, name, &[row], width),
            None => Ok(None),
        };
        let (Some(ids), Some(logits)) = (whole(TensorName::TopIds)?, whole(TensorName::TopLogits)?)
        else {
            return Ok(None);
        };
        let vocabulary = self.width(Site::LOGITS, TensorName::Result, row).unwrap_or(1);
        let all = self.sketches(Site::LOGITS, TensorName::Result, &[row])?[0].unwrap_or_default();
        Ok(Some(TopLogits {
            ids: ids.iter().map(|bits| TokenId(bits.to_bits())).collect(),
            logits: Floats(logits),
            rms: Real(all.norm / (vocabulary as f32).sqrt()),
        }))
    }

    /// The largest logits of the whole vocabulary. Each rank may have listed only its own.
    pub fn top_logits_of_all(ranks: &[&Self], row: usize) -> Result<Option<TopLogits>> {
        let lists = ranks.iter().filter_map(|rank| rank.top_logits(row).transpose());
        let lists = lists.take(if ranks[0].cache.is_some() { ranks.len() } else { 1 });
        let lists = lists.collect::<Result<Vec<_>>>()?;
        let Some(shortest) = lists.iter().min_by_key(|it| it.ids.len()) else { return Ok(None) };
        let listed =
            lists.iter().flat_map(|it| it.ids.iter().copied().zip(it.logits.0.iter().copied()));
        let mut all =
            Vec::from_iter(Rows::from_iter(listed.map(|it| (it.0.index(), it))).into_values());
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (ids, logits) = all.into_iter().take(shortest.ids.len()).unzip();
        Ok(Some(TopLogits { ids, logits: Floats(logits), rms: shortest.rms }))
    }

    /// The sequences of the rank at `index` among `ranks`, which are in rank order.
    pub fn sequences(ranks: &[&Self], index: usize, extent: &Extent) -> Result<Vec<Sequence>> {
        let (journal, sites) = (ranks[index], ranks[index].sites());
        let sequence = |request: Request| {
            let arithmetic = Arithmetic::of(&[journal], &request);
            ensure!(
                !arithmetic.quantizing.of_activations(),
                "the engine quantises its activations or its KV cache, so two correct runs may differ \
                 by more than `diff` allows; use `tpgate audit` on each"
            );
            let precision = arithmetic.between_runs();
            let (mut sequence, rows) = journal.tokens_of(request)?;
            sequence.numerics = Some(Numerics { precision, exact: false });
            let rows = &rows[..rows.len().min(journal.trace_tokens)];
            for &site in &sites {
                let trace = Self::trace(ranks, index, site, rows)?;
                if !(trace.input.is_empty() && trace.result.is_empty()) {
                    sequence.sites.insert(site, trace);
                }
            }
            // A sharded embedding module may return a partial, and the first norm gets the sum.
            if let Some(&first) = sites.iter().find(|site| site.layer.is_some()) {
                let result = by_position(journal.trace_rows(first, TensorName::Residual, rows)?);
                if !result.is_empty() {
                    sequence.sites.insert(Site::EMBED, SiteTrace { result, ..Default::default() });
                }
            }
            Ok(sequence)
        };
        let requests = follow(journal, extent);
        let passes = requests.iter().flat_map(|request| &request.passes);
        let hits = passes.filter(|pass| pass.after_cache_hit);
        let reused: BTreeSet<usize> =
            hits.flat_map(|it| &it.rows[..it.first_own]).copied().collect();
        // A request that only filled the cache is compared as a part of those that used it.
        let is_compared = |request: &Request| match request.passes.last() {
            Some(pass) if request.generated.is_empty() => {
                !pass.rows.iter().all(|row| reused.contains(row))
            }
            last => last.is_some() || request.unfollowed.is_some(),
        };
        requests.into_iter().filter(is_compared).map(sequence).collect()
    }

    /// A request's tokens and choices, and the row that computed each token that was kept.
    fn tokens_of(&self, request: Request) -> Result<(Sequence, Vec<usize>)> {
        let mut last = request.passes.last().cloned().unwrap_or_default();
        if let Some(choice) = request.choices.last() {
            last.rows.truncate(choice.position);
            last.tokens.truncate(choice.position);
        }
        let sampler = request.sampler.as_ref();
        // Choices whose settings are not known may have been sampled.
        let is_sampled = sampler.map_or(!request.choices.is_empty(), |it| it.sampling().is_some());
        let mut sequence = Sequence {
            is_sampled,
            is_adjusted: sampler.is_some_and(Sampler::adjusts_logits),
            prompt_len: request.prompt.len().min(last.tokens.len()),
            tokens: last.tokens,
            is_cut: request.partial == Some(Partial::Cut),
            lacks_prefix: request.passes.iter().any(|pass| !pass.has_prefix()),
            unfollowed: request.unfollowed.clone(),
            name: request.name.clone(),
            ..Sequence::default()
        };
        // A cached position's logits belong to the request that computed it.
        let own = request.passes.iter().flat_map(|pass| {
            pass.rows.iter().enumerate().take(last.rows.len()).skip(pass.first_own)
        });
        let chosen = request.choices.iter().filter_map(|it| Some((it.position - 1, it.row?)));
        let own = own.map(|(position, row)| (position, *row));
        for (position, row) in Rows::from_iter(own.chain(chosen)) {
            let Some(mut top) = self.top_logits(row)? else { continue };
            if sequence.is_adjusted {
                // An adjustment may raise a token that is not listed, so only the choice is known.
                let index = (position + 1).checked_sub(request.prompt.len());
                let Some(&chosen) = index.and_then(|at| request.generated.get(at)) else {
                    continue;
                };
                let least = top.logits.0.last().copied();
                top = adjusted(&top, &request, position + 1);
                if sampler
                    .is_some_and(|it| it.unknown.is_none() && !it.adjustments.may_raise_a_logit())
                    && let Some((largest, least)) = top.logits.0.first().zip(least)
                {
                    sequence.unlisted_gap.insert(position + 1, largest - least);
                }
                sequence.likeliest.insert(position + 1, chosen);
                sequence.top.extend((top.gap(chosen) == Some(0.0)).then_some((position + 1, top)));
                continue;
            }
            // Of several tokens with the largest logit, the engine's own choice is the likeliest.
            let taken = sequence.tokens.get(position + 1).copied();
            let taken = taken.filter(|token| top.gap(*token) == Some(0.0));
            sequence.likeliest.insert(position + 1, taken.unwrap_or(top.ids[0]));
            sequence.greedy.extend(taken.map(|_| position + 1));
            sequence.top.insert(position + 1, top);
        }
        Ok((sequence, last.rows))
    }

    fn trace(ranks: &[&Self], index: usize, site: Site, rows: &[usize]) -> Result<SiteTrace> {
        let journal = ranks[index];
        let read = |name| journal.trace_rows(site, name, rows).map(by_position);
        let mut trace = SiteTrace { result: read(TensorName::Result)?, ..SiteTrace::default() };
        // The final norm's output is left out, since tpgate's own traces do not have it.
        if site.layer.is_some() {
            (trace.input, trace.partial) = (read(TensorName::Input)?, read(TensorName::Partial)?);
        }
        let outputs = ranks.iter().map(|rank| rank.trace_rows(site, TensorName::Output, rows));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        for (position, own) in by_position(outputs[index].clone()) {
            let all: Vec<Row> = outputs.iter().filter_map(|rank| rank[position]).collect();
            let is_copy = |at: usize| all[..at].iter().any(|other| other.is_copy_of(&all[at]));
            if all.len() == 1 || (0..all.len()).any(is_copy) {
                trace.result.insert(position, own);
            } else {
                trace.partial.insert(position, own);
                trace.result.insert(position, Row::sum(&all));
            }
        }
        let mut position = 0;
        journal.for_each_row((site, TensorName::Pieces), false, rows, |row| {
            if let Some((slot, values)) = row
                && (trace.columns.is_empty() || trace.columns == slot.edges)
            {
                trace.columns.clone_from(&slot.edges);
                trace.pieces.insert(position, values.to_vec());
            }
            position += 1;
        })?;
        // If the tap saw no sum, it took this rank's columns for the whole projection's.
        let own = Self::columns(ranks, site, None).map(|all| all[index].clone());
        if let Some(Range { start, end }) = own.filter(|_| !trace.partial.is_empty())
            && (trace.columns.first(), trace.columns.last()) != (Some(&start), Some(&end))
        {
            (trace.columns, trace.pieces) = (vec![start, end], Rows::new());
        }
        // Some engines add a bias before the all-reduce and some after, so such partials differ.
        if journal.shards.get(&site).is_some_and(|shard| shard.bias) {
            trace.partial.clear();
        }
        Ok(trace)
    }
}

/// The listed logits after the request's penalties and biases, largest first.
fn adjusted(top: &TopLogits, request: &Request, position: usize) -> TopLogits {
    let listed = || top.ids.iter().copied().zip(top.logits.0.iter().copied());
    let size = top.ids.iter().map(|id| id.index() + 1).max().unwrap_or(0).min(MAX_WIDTH);
    let mut logits = vec![0.0; size];
    listed().filter(|(id, _)| id.index() < size).for_each(|(id, it)| logits[id.index()] = it);
    let generated = &request.generated[..position - request.prompt.len()];
    for sampler in request.sampler.iter().filter(|sampler| sampler.unknown.is_none()) {
        sampler.adjustments.apply(&mut [&mut logits], &request.prompt, generated);
    }
    let pairs = top.ids.iter().filter_map(|id| Some((*id, *logits.get(id.index())?)));
    let mut pairs = Vec::from_iter(pairs.filter(|(_, logit)| *logit != f32::NEG_INFINITY));
    pairs.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (ids, logits) = pairs.into_iter().unzip();
    TopLogits { ids, logits: Floats(logits), rms: top.rms }
}

fn by_position(rows: Vec<Option<Row>>) -> Rows {
    rows.into_iter().enumerate().filter_map(|(position, row)| Some((position, row?))).collect()
}

impl Row {
    /// The sketch of a sum. Its norm cannot be had from the terms, so it is marked as unknown.
    fn sum(terms: &[Row]) -> Row {
        let mut sum = Row(std::array::from_fn(|at| terms.iter().map(|term| term.0[at]).sum()));
        sum.0[SKETCH] = -sum.lanes().iter().map(|lane| lane * lane).sum::<f32>().sqrt();
        sum
    }
}
