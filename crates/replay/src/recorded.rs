//! Reads what a run folder holds about one rank in one case.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tpgate_base::{
    ids::{Op, Rank, TokenId},
    text,
    vote::Vote,
};
use tpgate_checker::ranks::Rows;
use tpgate_checkpoint::{Checkpoint, plan::Parallelism};
use tpgate_evidence::{
    CaseRecord, Check, DisputedRow, Finding, FindingKind, ModelRecord,
    capture::{self, Capture},
    folder::{self, Header},
    rank_log::RankLog,
};

use super::same_model::Digests;

pub struct RecordedRun {
    pub header: Header,
    pub rank: Rank,
    pub model: ModelRecord,
    pub case: CaseRecord,
    /// The prompt, and the generated tokens that were fed back.
    pub tokens: Vec<TokenId>,
    /// The digests of the rank's copy of the checkpoint, or else of the copy that most ranks had.
    pub digests: Option<Digests>,
    /// The copies that the rank's was compared with, if the run found it wrong.
    pub other_copies: Vec<Digests>,
    /// The first finding that names this rank, in this case or outside all cases.
    pub cause: Option<Finding>,
    /// If the rank is blamed for its weights, its reading of a row, and one that differs from it.
    pub disputed_row: Option<(DisputedRow, DisputedRow)>,
    folder: PathBuf,
}

fn disputed_row(logs: &[RankLog], rank: Rank, suite: usize) -> Option<(DisputedRow, DisputedRow)> {
    let row_of = |log: &RankLog| log.model(suite)?.weights?.disputed.clone();
    let own = row_of(logs.iter().find(|log| log.rank == rank)?)?;
    let differs = |other: &DisputedRow| own.first_difference(&other.values).is_some();
    logs.iter().filter_map(row_of).find(differs).map(|other| (own, other))
}

impl RecordedRun {
    pub fn read(path: &Path, rank: Rank, case: Option<&str>) -> Result<Self> {
        let (header, evidence) = folder::read(path)?;
        ensure!(
            rank.0 < header.world,
            "--rank {rank}: the run had ranks 0 to {}",
            header.world - 1
        );
        let verdict = tpgate_judge::judge(&evidence);
        let names = || verdict.cases.iter().map(|case| case.name.as_str());
        let failed = verdict.findings.iter().find_map(|finding| finding.case.as_deref());
        let name = case
            .or(failed)
            .or(names().next())
            .with_context(|| format!("{}: the run has no case to replay", path.display()))?;
        ensure!(
            names().any(|known| known == name),
            "--case {name:?} is not in the run; {}",
            text::suggest_name(name, names())
        );

        // A rank that died may not have recorded the case, and any other rank's record will do.
        let mut logs: Vec<RankLog> = evidence.journals.iter().map(RankLog::of).collect();
        logs.sort_by_key(|log| log.rank != rank);
        let found = logs
            .iter()
            .filter_map(|log| log.cases.get(name))
            .find_map(|case| Some((case.model?, case)));
        let (model, case_log) = found
            .with_context(|| format!("{}: no rank got as far as case {name:?}", path.display()))?;
        let case = case_log.record;
        ensure!(!case.prompt.is_empty(), "{}: case {name:?} has no prompt", path.display());
        let own_findings = || verdict.findings.iter().filter(|it| it.ranks.contains(&rank));
        let cause = own_findings().find(|it| it.case.as_deref().is_none_or(|case| case == name));
        let is_blamed_for_weights = cause.is_some_and(|cause| cause.check == Check::Weights);
        let copies = Vote::of(logs.iter().filter_map(|log| {
            let files = &log.model(model.suite)?.weights?.files;
            Some((log.rank, files.iter().map(|(name, file)| (name.clone(), file.1)).collect()))
        }));
        let own_copy = copies.groups.iter().find(|(_, ranks)| ranks.contains(&rank));
        let digests = own_copy.map(|(copy, _)| copy).or(copies.leader()).cloned();
        let has_wrong_copy = own_findings().any(|it| {
            it.kind == Some(FindingKind::WrongCheckpoint) && it.case.as_deref() == Some(name)
        });
        let golden = case.oracle.golden.iter().map(|golden| golden.digests.clone());
        let other_copies = copies.groups.into_iter().map(|(copy, _)| copy).chain(golden);
        let mut recorded = Self {
            digests,
            other_copies: other_copies.filter(|_| has_wrong_copy).collect(),
            rank,
            model: model.clone(),
            case: case.clone(),
            tokens: case.prompt.clone(),
            folder: path.to_owned(),
            cause: cause.cloned(),
            disputed_row: disputed_row(&logs, rank, model.suite).filter(|_| is_blamed_for_weights),
            header,
        };
        let run = recorded.capture(Some(rank))?.map_or(0, |capture| capture.place.run);
        if let Some(output) = case_log.runs.get(run).and_then(|run| run.output) {
            // The last generated token was never fed.
            recorded.tokens.extend(output.tokens().split_last().map_or(&[][..], |(_, fed)| fed));
        }
        Ok(recorded)
    }

    pub fn parallelism(&self) -> Parallelism {
        Parallelism { world: self.header.world, expert_parallel: self.model.setup.expert_parallel }
    }

    /// Opens the checkpoint that `model` names, or else the one that the rank had.
    pub fn open_checkpoint(&self, model: Option<&str>) -> Result<Checkpoint> {
        let revision = self.model.revision.as_deref().filter(|_| model.is_none());
        let (model, task) = (model.or(self.model.model.as_deref()), self.case.settings.task);
        let has_experts = self.model.setup.sites.iter().any(|site| site.op == Op::Moe);
        tpgate_runtime::suite::open_checkpoint(model, revision, task, has_experts)
    }

    pub fn blamed(&self, check: Check) -> bool {
        self.cause.as_ref().is_some_and(|cause| cause.check == check)
    }

    /// Reads a rank's captured partial and result. If `rank` is `None`, it reads the site's
    /// captured input.
    pub fn capture(&self, rank: Option<Rank>) -> Result<Option<Capture>> {
        Capture::read(&self.folder.join(capture::file_name(&self.case.name, rank)))
    }

    fn rows_of(&self, rank: Rank, name: &str) -> Result<Rows> {
        let missing = || format!("{}: rank {rank}'s capture is missing", self.folder.display());
        Rows::from_capture(&self.capture(Some(rank))?.with_context(missing)?, name)
    }

    /// Returns the sum of all ranks' partials and, for each row, the sum of their norms.
    pub fn sum_of_partials(&self, own: &Rows) -> Result<(Rows, Vec<f64>)> {
        let (mut total, mut norms) =
            (vec![0f64; own.values.len()], vec![0.0; own.positions().len()]);
        for rank in Rank::all(self.header.world) {
            let partial = self.rows_of(rank, "partial")?;
            total.iter_mut().zip(&partial.values).for_each(|(sum, &part)| *sum += f64::from(part));
            norms.iter_mut().zip(partial.norms()).for_each(|(sum, part)| *sum += part);
        }
        let values = total.into_iter().map(|sum| sum as f32).collect();
        Ok((Rows { values, fixed: Vec::new(), ..*own }, norms))
    }

    /// Returns the all-reduce's result as another rank received it. It prefers a rank that is not
    /// blamed.
    pub fn other_rank_result(&self) -> Result<Option<Rows>> {
        let is_blamed = |rank| self.cause.as_ref().is_some_and(|cause| cause.ranks.contains(&rank));
        let other = Rank::all(self.header.world).min_by_key(|&it| (it == self.rank, is_blamed(it)));
        other.map(|rank| self.rows_of(rank, "result")).transpose()
    }
}
