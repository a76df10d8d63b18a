//! Checks what every rank computes for itself between the blocks: the embedding, the norms and
//! the hand-over from one pipeline stage to the next.

use anyhow::Result;
use tpgate_base::{
    ids::{Rank, Site},
    vote::Vote,
};
use tpgate_evidence::{
    cause::Setting,
    measurement::{Measurement, Stage},
    rounding::MAX_COPY_ERROR,
    tap::{TapJournal, TensorName},
};
use tpgate_model::RmsNorm;
use tpgate_numerics::projection::Sketch;

use super::{
    batches::SiteAudit,
    pass::{PassAudit, chunks},
};
use crate::{ByRank, groups::Groups, sample::Sample, tested::Tested};

/// The values that a norm's epsilon may have been given in place of the config's.
const EPSILONS: [f32; 7] = [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12];

/// It has the site of the first block.
pub struct EmbeddingAudit(pub Site);

impl SiteAudit for EmbeddingAudit {
    type Together = ();

    fn compute(&self, passes: &[PassAudit]) -> Result<Vec<()>> {
        Ok(vec![(); passes.len()])
    }

    fn check(&self, pass: PassAudit, _: Option<()>) -> Result<()> {
        check_embedding(&pass, self.0)
    }
}

/// Compares the first norm's input with the rows of the embedding table.
fn check_embedding(pass: &PassAudit, first_block: Site) -> Result<()> {
    let (auditor, checkpoint) = (pass.auditor, pass.auditor.checkpoint);
    let got = pass.required(first_block, TensorName::Residual)?;
    let multipliers = checkpoint.config.multipliers;
    let mut samples = vec![Vec::new(); got.len()];
    for (row, position) in pass.positions().enumerate() {
        let token = &pass.pass.tokens[position..=position];
        let mut stored = auditor.reference().rows_of(Site::EMBED, token)?;
        // Under autocast, the embedding is not rounded to the precision of the blocks.
        let mut rounded = stored.clone();
        auditor.precision().round_all(&mut rounded);
        stored.iter_mut().for_each(|it| *it *= multipliers.embedding);
        rounded.iter_mut().for_each(|it| *it *= multipliers.embedding_in(auditor.precision()));
        auditor.precision().round_all(&mut rounded);
        let expected = auditor.sketch_rows(&[stored, rounded].concat(), auditor.hidden());
        for (samples, got) in samples.iter_mut().zip(&got) {
            let [a, b] = [0, 1].map(|at| Sample::of_sketches(position, &got[row], &expected[at]));
            let nearer = if b.error < a.error { b } else { a };
            samples.push(nearer.with_noise(MAX_COPY_ERROR));
        }
    }
    let mut measured = pass.series.check(Stage::Embedding, &samples, None)?;
    // If all ranks got wrong rows, but only for tokens that one rank looks up, those rows are its
    // own.
    let vocabulary = Some(checkpoint.config.vocab_size);
    if measured.iter().all(|it| it.breach(auditor.threshold).is_some())
        && let Some(ranges) = TapJournal::columns(pass.ranks(), Site::EMBED, vocabulary)
    {
        let wrong = samples.iter().flatten().filter(|it| it.error.is_nan() || it.error > it.noise);
        let tokens: Vec<usize> = wrong.map(|it| pass.pass.tokens[it.position].index()).collect();
        let owns = |rank: usize| tokens.iter().any(|token| ranges[rank].contains(token));
        measured.retain(|it| owns(it.rank.0) || !(0..ranges.len()).any(owns));
    }
    pass.record(measured);
    Ok(())
}

/// If the `next` site begins a pipeline stage, each of its ranks must have received a copy of what
/// this one sent.
pub fn check_hand_over(pass: &PassAudit, next: Site) -> Result<()> {
    let stages = pass.auditor.stages;
    if stages.ranks_at(pass.site) == stages.ranks_at(next) {
        return Ok(());
    }
    let [sent, received] = [pass.site, next].map(|it| pass.required(it, TensorName::HandedOver));
    for (rank, (sent, received)) in sent?.iter().zip(received?).enumerate() {
        let rows = pass.positions().zip(received.iter().zip(sent));
        let samples = rows
            .map(|(at, (got, own))| Sample::of_sketches(at, got, own).with_noise(MAX_COPY_ERROR));
        let measured = pass.series.measure(Stage::HandOver, rank, &Vec::from_iter(samples));
        pass.record([Measurement { site: next, ..measured }]);
    }
    Ok(())
}

/// The sketches of what a norm makes of a recorded tensor.
pub fn normed(pass: &PassAudit, norm: &RmsNorm, input: TensorName) -> Result<Vec<Sketch>> {
    let (auditor, mut all) = (pass.auditor, Vec::new());
    for chunk in chunks(pass.positions()) {
        let normed =
            norm.apply(auditor.k, &auditor.shared_rows(pass.site, input, &pass.pass.rows[chunk])?)?;
        all.extend(auditor.sketch_rows(&auditor.k.download(&normed)?.real(), normed.cols));
    }
    Ok(all)
}

/// Checks the site's norm on every rank, and that the ranks agree on its input and its output.
/// Returns the sketches of its input.
pub fn check_norm(pass: &mut PassAudit, norm: &RmsNorm) -> Result<ByRank<Sketch>> {
    let (auditor, site) = (pass.auditor, pass.site);
    let residual = pass.required(site, TensorName::Residual)?;
    let expected = normed(pass, norm, TensorName::Residual)?;
    pass.series.groups =
        Groups::of(pass.pass.first_own, &pass.pass.tokens[pass.positions()], &expected);
    let input = pass.required(site, TensorName::Input)?;
    let of_rank = |got: &Vec<Sketch>| {
        let rows = pass.positions().zip(got.iter().zip(&expected));
        let samples = rows.map(|(at, (got, own))| Sample::of_sketches(at, got, own));
        samples.map(|it| it.with_noise(auditor.rounding())).collect()
    };
    let samples: ByRank<Sample> = input.iter().map(of_rank).collect();
    let test = |positions: &[usize], _| {
        Ok(test_epsilons(pass, norm.eps, &residual[0], &samples, positions))
    };
    pass.record(pass.check(Stage::Norm, &samples, &test)?);
    for (stage, copies) in [(Stage::ResidualCopies, &residual), (Stage::InputCopies, &input)] {
        check_copies(pass, stage, |rank, row| Some(copies[rank][row]));
    }
    Ok(residual)
}

/// Another epsilon scales each row by a factor that follows from the size of the norm's input.
fn test_epsilons(
    pass: &PassAudit,
    own: f32,
    residual: &[Sketch],
    samples: &ByRank<Sample>,
    positions: &[usize],
) -> Vec<Tested> {
    let (first, mut tested) = (pass.positions().start, Vec::new());
    for eps in EPSILONS.into_iter().filter(|eps| *eps != own) {
        let factor = |position: usize| {
            let square =
                f64::from(residual[position - first].norm).powi(2) / pass.auditor.hidden() as f64;
            ((square + f64::from(own)) / (square + f64::from(eps))).sqrt() - 1.0
        };
        tested.extend(samples.iter().enumerate().map(|(rank, samples)| {
            let fit =
                pass.series.fit_factors(positions.iter().map(|at| &samples[at - first]), factor);
            Tested::setting(Setting::NormEpsilon(eps), rank, fit)
        }));
    }
    tested
}

/// One rank's sketch of a row that all ranks hold.
#[derive(Clone, Copy)]
pub struct Replica(pub Sketch);

impl PartialEq for Replica {
    fn eq(&self, other: &Self) -> bool {
        let bound = MAX_COPY_ERROR * self.0.norm.max(other.0.norm);
        // Rows that are not finite fail the other stages.
        self.0.distance(&other.0) <= bound.into()
            || !(self.0.norm.is_finite() || other.0.norm.is_finite())
    }
}

/// Finds the first row on which the ranks' copies differ, and measures the minority against the
/// rest.
pub fn check_copies(pass: &PassAudit, stage: Stage, copy: impl Fn(usize, usize) -> Option<Sketch>) {
    let world = pass.ranks().len();
    for (row, position) in pass.positions().enumerate() {
        let ballots = (0..world).filter_map(|at| Some((Rank(at), Replica(copy(at, row)?))));
        let mut copies = ballots.clone().map(|it| it.1);
        if copies.next().is_none_or(|first| copies.all(|it| first == it)) {
            continue;
        }
        let vote = Vote::of(ballots);
        let Some(dissent) = vote.dissent() else { continue };
        let sample = Sample::of_sketches(position, &dissent.odd.0, &dissent.usual.0);
        let of_rank =
            |rank: &Rank| pass.series.measure(stage, rank.0, &[sample.with_noise(MAX_COPY_ERROR)]);
        return pass.record(dissent.blamed.iter().map(of_rank));
    }
}
