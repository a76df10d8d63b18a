//! Runs the reference for a block of experts on a recording's inputs.
//!
//! Fused kernels do not show which experts they chose. Where the router's logits nearly tie, each
//! choice that the tie allows is computed, and the one that is nearest to the engine's partials is
//! taken. It is the same choice for all ranks, so ranks that route differently are still wrong.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result};
use tpgate_base::{
    ids::{Expert, Op, Site},
    sync::lock,
};
use tpgate_evidence::{
    cause::Scaled,
    measurement::Measurement,
    rounding::Rounding,
    statistic::{Along, Fit},
    tap::TensorName,
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{RmsNorm, Router};
use tpgate_numerics::{
    projection::Lanes,
    routing::{Route, RouterLogits},
};

use super::{
    expected::{Both, Expected, ExpertPart, RecordedBlock, Terms},
    recorded::Outputs,
    sharding::Probe,
};
use crate::{
    causes::Causes,
    recording::{
        Auditor,
        pass::{Missing, PassAudit, chunks, input_rows},
    },
    reference::experts::norm_and_router,
    reference::sharding::{Sharding, Shared, Split},
    sample::{MIN_NORM, Sample, Samples, dot},
    tested::Tested,
};

/// How many tokens the sharding is found from, and among how many those without a tie are sought.
const PROBE_ROWS: (usize, usize) = (32, 256);
/// How often the regression on all experts revises the weight of each.
const REGRESSION_SWEEPS: usize = 50;

pub struct RecordedExperts<'a> {
    auditor: &'a Auditor<'a>,
    norm: RmsNorm,
    router: Router,
    sharding: Sharding,
    terms: Terms,
    /// If the router gives all experts the same logit, those that the engine chooses for every
    /// token.
    constant_choice: Option<Vec<usize>>,
}

impl<'a> RecordedExperts<'a> {
    pub fn load(auditor: &'a Auditor, site: Site, last_split: &mut Option<Split>) -> Result<Self> {
        let (k, specs) = (auditor.k, auditor.reference().specs(site));
        let moe = auditor.checkpoint.config.moe.as_ref().context("no experts")?;
        let (norm, router) = norm_and_router(&auditor.reference(), site)?;

        // The rows are taken from all over the recording, since a run of one token says little.
        let all = auditor.requests.iter().flat_map(|request| request.own_rows());
        let mut rows: Vec<usize> = all.clone().step_by(all.count() / PROBE_ROWS.1 + 1).collect();
        let recorded = match auditor.shared_rows(site, TensorName::Input, &rows) {
            Err(error) if error.is::<Missing>() => {
                rows.clear();
                k.zeros(0, auditor.hidden())?
            }
            recorded => recorded?,
        };
        let logits =
            if rows.is_empty() { Vec::new() } else { router.rounded_logits(k, &recorded)? };
        let is_tied = |at: usize| {
            !logits[at].tied_choices(rounding(auditor).tie(), &logits[at].top(moe.top_k)).is_empty()
        };
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_by_cached_key(|&at| (is_tied(at), at.reverse_bits()));
        order.truncate(PROBE_ROWS.0);
        let (rows, input) =
            (Vec::from_iter(order.iter().map(|&at| rows[at])), k.gather_rows(&recorded, &order)?);
        let probe = Probe { auditor, specs: &specs, moe, rows: &rows, input };
        let world = auditor.stages.width();
        let terms = Terms { term_of: vec![0; world], rank_of_term: vec![0] };
        let shared = auditor.experts_over_replicas();
        let sharding = shared.map_or_else(
            || probe.whole(),
            |(how, replicas)| Sharding::over_replicas(&specs, moe, how, [replicas * world, world]),
        );
        let mut reference = Self { auditor, norm, router, sharding, terms, constant_choice: None };
        // Missing evidence is reported for each request that lacks it.
        let outputs = Outputs::read(auditor, site, &rows, true).ok().filter(|_| !rows.is_empty());
        let is_constant = |it: &RouterLogits| it.routed.iter().all(|logit| *logit == it.routed[0]);
        if let Some(outputs) = outputs.as_ref().filter(|_| logits.iter().all(is_constant)) {
            reference.constant_choice =
                Some(reference.find_constant_choice(&probe, &outputs.summed())?);
        }
        // What a rank adds to its replica's sum has come from the other replicas' ranks too.
        let are_own = |it: &Outputs| world > 1 && shared.is_none() && !it.has_unseen_partials();
        let Some(outputs) = outputs.filter(are_own) else {
            return Ok(reference);
        };

        // The sum does not depend on the sharding, so it can settle the ties that are left.
        let has_tie = order.last().is_some_and(|&at| is_tied(at));
        let chosen = match has_tie {
            true => reference.resolve_ties(&probe.input, &outputs.summed(), 0)?.chosen,
            false => order.iter().map(|&at| logits[at].top(moe.top_k)).collect(),
        };
        let route =
            |(&at, chosen): (&usize, &Vec<usize>)| reference.router.route(at, &logits[at], chosen);
        let routes = Vec::from_iter(order.iter().zip(&chosen).map(route));
        reference.sharding = probe.find(&routes, &outputs, last_split.as_ref())?;
        *last_split = Some(reference.sharding.routed.split.clone());
        if reference.sharding.routed.split != Split::Whole {
            reference.terms =
                Terms { term_of: (0..world).collect(), rank_of_term: (0..world).collect() };
        }
        Ok(reference)
    }

    /// Finds which experts an engine chooses among all that tie. There are too many choices to try,
    /// but it makes the same one for every token, so the results are regressed on each expert's.
    fn find_constant_choice(&self, probe: &Probe, results: &Outputs) -> Result<Vec<usize>> {
        let (auditor, x) = (probe.auditor, &probe.input);
        let logits = self.router.rounded_logits(auditor.k, x)?;
        let all = Vec::from_iter(0..probe.moe.experts);
        let routes = logits.iter().enumerate().map(|(at, it)| self.router.route(at, it, &all));
        let each = self.compute(None, x, &Vec::from_iter(routes))?;
        let result = |row: usize| {
            results.results[0][row].unwrap_or_default().lanes.minus(each.bias(row).lanes)
        };
        let (mut left, mut weights) =
            (Vec::from_iter((0..x.rows).map(result)), vec![0.0; all.len()]);
        for &expert in all.iter().cycle().take(REGRESSION_SWEEPS * all.len()) {
            let own = || {
                each.own_experts[0].iter().map(|row| {
                    Lanes::total(
                        row.iter()
                            .filter(|it| it.expert == Expert::Routed(expert))
                            .map(|it| it.lanes),
                    )
                })
            };
            let along: f64 = own().zip(&left).map(|(own, left)| own.dot(*left)).sum();
            let step = (along / own().map(|it| it.dot(it)).sum::<f64>().max(MIN_NORM)) as f32;
            weights[expert] += step;
            left.iter_mut().zip(own()).for_each(|(left, own)| *left = left.plus(-step, own));
        }
        Ok(RouterLogits::plain(weights).top(self.router.top_k))
    }

    /// What the ranks should have for the rows of `x`, if those go to the experts on `routes`. A
    /// run `on` perturbed kernels leaves out each expert's own part.
    fn compute(&self, on: Option<&dyn Kernels>, x: &Tensor, routes: &[Route]) -> Result<Expected> {
        let (auditor, k) = (self.auditor, on.unwrap_or(self.auditor.k));
        let Sharding { routed, shared, shared_slices } = &self.sharding;
        let of_shared = shared_slices.shared(&auditor.reference().on(k), x, routes)?;
        let (bias, bias_shares) = match shared {
            Shared::Shares(shares) if routes[0].has(Expert::Shared) => {
                (k.read(&of_shared[0])?, shares.clone())
            }
            _ => (Vec::new(), vec![0.0; self.terms.term_of.len()]),
        };
        let mut parts = vec![vec![Vec::new(); x.rows]; self.terms.rank_of_term.len()];
        let mut routed = routed.partials(&auditor.reference().on(k), x, routes, &mut |it| {
            let values = if on.is_none() { k.read(it.output)? } else { Vec::new() };
            for (&row, sketch) in it.rows.iter().zip(auditor.sketch_rows(&values, x.cols)) {
                let term = it.rank.min(parts.len() - 1);
                parts[term][row].push(ExpertPart {
                    expert: it.expert,
                    holder: it.rank,
                    lanes: sketch.lanes,
                });
            }
            Ok(())
        })?;
        // Those of the ranks of all replicas make up one term.
        for more in routed.split_off(parts.len()) {
            k.index_add(&mut routed[0], &Vec::from_iter(0..x.rows), &more)?;
        }
        let of_term = |(rank, mut partial): (usize, Tensor)| -> Result<Vec<_>> {
            if let Shared::Rows(_) = shared {
                k.index_add(&mut partial, &Vec::from_iter(0..x.rows), &of_shared[rank])?;
            }
            let values = k.read(&partial)?;
            let mut dots =
                values.chunks_exact(x.cols).zip(bias.chunks_exact(x.cols)).map(|(a, b)| dot(a, b));
            let sketches = auditor.sketch_rows(&values, x.cols).into_iter();
            Ok(sketches.map(|it| (it, dots.next().unwrap_or(0.0))).collect())
        };
        let terms = routed.into_iter().enumerate().map(of_term).collect::<Result<Vec<_>>>()?;
        let of_rank = |&term: &usize| (terms[term].clone(), parts[term].clone());
        let (partials, own_experts) = self.terms.term_of.iter().map(of_rank).unzip();
        let (biases, chosen) =
            (auditor.sketch_rows(&bias, x.cols), routes.iter().map(Route::chosen).collect());
        Ok(Expected { heads: None, partials, biases, bias_shares, chosen, own_experts })
    }

    /// How far row `at` of `expected` is from the engine's `row`, and whether that is plainly no
    /// more than rounding on every rank.
    fn misfit(&self, expected: &Expected, at: usize, outputs: &Outputs, row: usize) -> (f64, bool) {
        let results = outputs.result_lanes(row).filter(|_| !outputs.has_partials(row));
        let distances: Vec<(f64, f64)> = if let Some(results) = results {
            let term = |&rank: &usize| expected.with_share(rank, at, 0.0).lanes;
            let terms = self.terms.rank_of_term.iter().map(term);
            let total = Lanes::total(terms.chain([expected.bias(at).lanes]));
            results.iter().map(|result| (result.minus(total).length(), total.length())).collect()
        } else {
            let of_rank = |rank: usize| {
                let got = outputs.partials[rank][row].unwrap_or_default();
                let wanted = expected.partial(rank, at);
                (got.distance(&wanted), wanted.norm.into())
            };
            (0..outputs.partials.len()).map(of_rank).collect()
        };
        let floor = f64::from(rounding(self.auditor).noise(0.0));
        // Logarithms make the ranks that fit count for more than one that is far off, and a rank
        // whose partial is not finite does not keep the others from their choice.
        let noise = (floor * outputs.largest_norm(row)).max(MIN_NORM);
        let total =
            distances.iter().map(|it| (it.0 + noise).ln()).filter(|it| it.is_finite()).sum();
        (total, distances.iter().all(|(distance, size)| *distance <= floor * size))
    }

    /// Computes a chunk, which begins at `first_row` of the `outputs`, with the choices that fit best.
    fn resolve_ties(&self, x: &Tensor, outputs: &Outputs, first_row: usize) -> Result<Expected> {
        let (k, top_k) = (self.auditor.k, self.router.top_k);
        let logits = self.router.rounded_logits(k, x)?;
        let route = |at: usize, chosen: &[usize]| self.router.route(at, &logits[at], chosen);
        let likeliest =
            |at: usize| self.constant_choice.clone().unwrap_or_else(|| logits[at].top(top_k));
        let routes: Vec<Route> = (0..x.rows).map(|at| route(at, &likeliest(at))).collect();
        let mut best = self.compute(None, x, &routes)?;
        let misfit =
            |expected: &Expected, at, row| self.misfit(expected, at, outputs, first_row + row);
        let mut open = Vec::from_iter(0..x.rows);
        for _ in 0..top_k {
            open.retain(|&row| !misfit(&best, row, row).1);
            let of_row = |row: usize| {
                let choices =
                    logits[row].tied_choices(rounding(self.auditor).tie(), &best.chosen[row]);
                choices.into_iter().map(move |it| route(row, &it))
            };
            let others: Vec<Route> = open.drain(..).flat_map(of_row).collect();
            for routes in chunks(0..others.len()).map(|chunk| &others[chunk]) {
                let rows: Vec<usize> = routes.iter().map(|route| route.position).collect();
                let other = self.compute(None, &k.gather_rows(x, &rows)?, routes)?;
                for (at, &row) in rows.iter().enumerate() {
                    if misfit(&other, at, row).0 < misfit(&best, row, row).0 {
                        best.set_row(row, &other, at);
                        open.push(row);
                    }
                }
            }
            open.dedup();
        }
        Ok(best)
    }
}

fn rounding(auditor: &Auditor) -> Rounding {
    Rounding::of_engine(auditor.arithmetic, Op::Moe)
}

impl Expected {
    /// The shared expert is left as it is, since it does not depend on the choice.
    fn set_row(&mut self, row: usize, from: &Expected, at: usize) {
        self.chosen[row].clone_from(&from.chosen[at]);
        for rank in 0..self.partials.len() {
            self.partials[rank][row] = from.partials[rank][at];
            self.own_experts[rank][row].clone_from(&from.own_experts[rank][at]);
        }
    }

    fn append(mut self, more: Expected) -> Self {
        self.partials.iter_mut().zip(more.partials).for_each(|(all, more)| all.extend(more));
        self.own_experts.iter_mut().zip(more.own_experts).for_each(|(all, more)| all.extend(more));
        self.biases.extend(more.biases);
        self.chosen.extend(more.chosen);
        self
    }
}

impl RecordedBlock for RecordedExperts<'_> {
    fn norm(&self) -> &RmsNorm {
        &self.norm
    }

    fn terms(&self) -> &Terms {
        &self.terms
    }

    fn expected(&self, passes: &[PassAudit], outputs: &Outputs) -> Result<Vec<Expected>> {
        let rows = input_rows(passes);
        let of_chunk = |chunk: Range<usize>| {
            let x = self.auditor.shared_rows(
                passes[0].site,
                TensorName::Input,
                &rows[chunk.clone()],
            )?;
            self.resolve_ties(&x, outputs, chunk.start)
        };
        let all = chunks(0..rows.len()).map(of_chunk).collect::<Result<Vec<_>>>()?;
        Ok(all.into_iter().reduce(Expected::append).context("a pass has no rows")?.split(passes))
    }

    fn perturbed_run(&self, both: Both, spans: &[Range<usize>], seed: u64) -> Result<Samples> {
        let Both { pass, expected, .. } = both;
        let (k, world) = (&pass.perturbed(seed), expected.partials.len());
        let mut all = vec![Vec::new(); world + 1];
        for chunk in spans.iter().cloned().flat_map(chunks) {
            let x = pass.input(chunk.clone())?;
            let rows = pass.row(chunk.start)..pass.row(chunk.end);
            let logits = self.router.rounded_logits(k, &x)?;
            let route = |(row, logits)| self.router.route(row, logits, &expected.chosen[row]);
            let routes = Vec::from_iter(rows.clone().zip(&logits).map(route));
            let moved = self.compute(Some(k), &x, &routes)?;
            for (at, (position, row)) in chunk.zip(rows).enumerate() {
                let sample = |moved, own| Sample::of_sketches(position, &moved, &own);
                for (rank, all) in all[..world].iter_mut().enumerate() {
                    all.push(sample(moved.partial(rank, at), expected.partial(rank, row)));
                }
                all[world].push(sample(moved.bias(at), expected.bias(row)));
            }
        }
        Ok(all)
    }

    fn test_causes(&self, both: Both, positions: &[usize], _: Causes) -> Result<Vec<Tested>> {
        let Both { pass, expected, outputs } = both;
        let mut tokens = BTreeMap::<(usize, Scaled), Vec<Along>>::new();
        let has_holders = pass.auditor.experts_over_replicas().is_some()
            && self.sharding.routed.split != Split::Whole;
        for (rank, partials) in outputs.partials.iter().enumerate() {
            for &position in positions {
                let (row, group) = (pass.row(position), pass.series.groups.by_input(position));
                let Some(got) = partials[row] else { continue };
                let wanted = expected.partial(rank, row);
                let error = got.lanes.minus(wanted.lanes);
                let size = f64::from(wanted.norm).max(MIN_NORM).powi(2);
                let mut parts = BTreeMap::<Scaled, Lanes>::new();
                for ExpertPart { expert, holder, lanes } in &expected.own_experts[rank][row] {
                    let of_holder = has_holders.then_some(Scaled::ExpertsOf(*holder));
                    for scaled in expert.index().map(Scaled::Expert).into_iter().chain(of_holder) {
                        let sum = parts.entry(scaled).or_default();
                        *sum = sum.plus(1.0, *lanes);
                    }
                }
                for (scaled, part) in parts {
                    let along = Along::new(group, error.dot(part) / size, part.dot(part) / size)
                        .by_angle(error.length() / size.sqrt(), pass.series.rounding.size);
                    tokens.entry((rank, scaled)).or_default().push(along);
                }
            }
        }
        let test = |((rank, scaled), tokens): ((usize, Scaled), Vec<Along>)| {
            let fit = Fit::of(&tokens, pass.auditor.threshold);
            Tested::factor(scaled, rank, fit, pass.series.rounding.size)
        };
        Ok(tokens.into_iter().map(test).collect())
    }

    /// The experts' weights are then the same for every token, and an engine may round them.
    fn rounds_all_tokens_alike(&self) -> bool {
        self.constant_choice.is_some()
    }
}

/// Records which experts the pass left out, and names the one that explains a wrong partial.
pub fn note_experts(both: Both, samples: &Samples, measured: &mut [Measurement]) {
    let Both { pass, expected, .. } = both;
    let (moe, reached) = (&pass.auditor.checkpoint.config.moe, expected.chosen.concat());
    let left = moe.iter().flat_map(|moe| 0..moe.experts).filter(|it| !reached.contains(it));
    lock(pass.progress).audit.unreached.push((pass.site, left.collect()));
    for (rank, own) in measured.iter_mut().enumerate() {
        let ran = |at: usize| {
            expected.own_experts[rank][pass.row(at)].iter().map(|it| it.expert).collect()
        };
        pass.series.name_expert(own, &samples[rank], ran);
    }
}
