//! `tpgate pack`, which puts all that a replay of a run's first finding needs into one file.

mod archive;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use tpgate_base::{
    ids::Rank,
    text::{self, printable},
};
use tpgate_checkpoint::{
    Checkpoint, Excerpt, Source,
    layout::{Axis, TensorSpec},
    plan::Plan,
};
use tpgate_evidence::{Event, capture, folder};

pub use self::archive::{Contents, WEIGHTS, write};
use crate::recorded::RecordedRun;

pub const NO_TEMPORARY_FOLDER: &str =
    "cannot make a temporary folder; free its disk, or set TMPDIR";
const NO_ROOM: [ErrorKind; 3] =
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge];

/// A pack's files, in a temporary folder that is deleted with this value.
pub struct Unpacked {
    pub folder: tempfile::TempDir,
    pub contents: Contents,
    label: String,
}

impl Unpacked {
    pub fn open(pack: &Path) -> Result<Self> {
        let (folder, label) = (tempfile::tempdir().context(NO_TEMPORARY_FOLDER)?, pack.display());
        let contents = archive::unpack(pack, folder.path()).map_err(|error| {
            let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
            match causes.find(|cause| NO_ROOM.contains(&cause.kind())) {
                Some(cause) => anyhow!(
                    "{}: this disk has no room to unpack {label}: {cause}; free some, or set TMPDIR",
                    std::env::temp_dir().display()
                ),
                None => {
                    anyhow!("{label}: not a whole, unaltered pack: {error:#}; copy or pack it again")
                }
            }
        })?;
        Ok(Self { folder, contents, label: label.to_string() })
    }

    pub fn source(&self, recorded: &RecordedRun) -> Result<Source> {
        let (label, case) = (self.label.clone(), &recorded.case.name);
        let is_packed = self.contents.case.as_ref() == Some(case);
        let excerpt = self.contents.checkpoint.clone().filter(|_| is_packed).with_context(|| {
            format!(
                "{label}: it has no captured tensors of case {case:?}, so a replay needs the whole \
                 checkpoint; give it with --model"
            )
        })?;
        self.excerpt(excerpt)
    }

    pub fn excerpt(&self, excerpt: Excerpt) -> Result<Source> {
        let label = self.label.clone();
        let bytes = File::open(self.folder.path().join(archive::WEIGHTS)).context(label.clone())?;
        Ok(Source::Excerpt { label, excerpt, bytes: bytes.into() })
    }
}

/// The weights that a replay reads. Of the embedding and the head, those are only the rank's rows.
fn needed_weights(
    recorded: &RecordedRun,
    checkpoint: &Checkpoint,
) -> Result<Vec<(TensorSpec, Option<Range<usize>>)>> {
    let config = &checkpoint.config;
    let vocab = Plan::new(config, recorded.parallelism())?.shard(recorded.rank).vocab.clone();
    let site = recorded.capture(Some(recorded.rank))?.map(|capture| capture.place.site);
    let with_rows = |spec: TensorSpec| {
        let rows = matches!(spec.rows, Axis::Vocab).then(|| vocab.clone());
        (spec, rows)
    };
    let at_site = site.into_iter().flat_map(|site| checkpoint.layout.at(config, site));
    let mut needed = Vec::from_iter(at_site.map(with_rows));
    if let Some((own, _)) = &recorded.disputed_row {
        for spec in checkpoint.layout.all(config).into_iter().filter(|it| it.name == own.tensor) {
            needed.extend([(spec.clone(), Some(own.row..own.row + 1)), with_rows(spec)]);
        }
    }
    Ok(needed)
}

/// The run folder's own files, without saved logits and the captures of other cases.
fn run_files(run: &Path, world: usize, case: Option<&str>) -> BTreeMap<String, PathBuf> {
    let ranks = || Rank::all(world).map(Some).chain([None]);
    let captures =
        case.into_iter().flat_map(|case| ranks().map(move |it| capture::file_name(case, it)));
    let of_ranks = Rank::all(world)
        .flat_map(|it| [format!("rank-{it}.jsonl"), format!("rank-{it}.device.log")]);
    let fixed = [folder::HEADER, "command.json", "verdict.json", "report.html"].map(str::to_owned);
    let names = fixed.into_iter().chain(of_ranks).chain(captures);
    let all = names.map(|name| (name.clone(), run.join(name)));
    all.filter(|(_, path)| path.is_file()).collect()
}

/// Writes the pack, and returns the lines that say what it holds.
pub fn pack(run: &Path, to: &Path, model: Option<&str>) -> Result<Vec<String>> {
    let (header, evidence) = folder::read(run)?;
    let verdict = tpgate_judge::judge(&evidence);
    let cause = verdict.findings.first();
    let cause =
        cause.with_context(|| format!("{}: the run has no finding to pack", run.display()))?;
    let (case, rank) = (cause.case.as_deref(), cause.ranks.first().copied().unwrap_or_default());
    let rank = Rank(rank.0.min(header.world - 1));
    let mut files = run_files(run, header.world, case);
    let prompts = evidence.journals.iter().flat_map(|journal| &journal.events);
    let prompts: BTreeSet<&str> = prompts
        .filter_map(|it| if let Event::Case(it) = it { Some(&*it.name) } else { None })
        .collect();
    let mut lines = vec![
        format!("finding: {}", printable(cause.cause())),
        "it holds:".to_owned(),
        "  the verdict and the journals, with host names, paths, the command and library settings"
            .to_owned(),
        format!(
            "  the prompts and outputs of every case that began: {}",
            printable(&text::shorten(&Vec::from_iter(prompts.clone()).join(", "), 200))
        ),
    ];

    let begun = case.filter(|case| prompts.contains(case));
    let recorded = begun.map(|case| RecordedRun::read(run, rank, Some(case))).transpose()?;
    let captured = recorded.as_ref().map(|it| it.capture(Some(rank))).transpose()?.flatten();
    let recorded = recorded.filter(|it| captured.is_some() || it.disputed_row.is_some());
    let (mut weights, mut excerpt) =
        (tempfile::NamedTempFile::new().context(NO_TEMPORARY_FOLDER)?, None);
    lines.extend(
        captured.map(|it| format!("  the tensors that were captured at {}", it.place.site)),
    );
    if let Some(recorded) = recorded {
        let (checkpoint, _) = crate::open_checkpoint(&recorded, model, None)?;
        let needed = needed_weights(&recorded, &checkpoint)?;
        excerpt = Some(checkpoint.excerpt(&needed, &mut weights)?);
        files.insert(archive::WEIGHTS.to_owned(), weights.path().to_owned());
        let sites = BTreeSet::from_iter(needed.iter().map(|(spec, _)| spec.site.to_string()));
        lines.push(format!(
            "  the model's config, and {} of its weights, from {}",
            text::bytes(weights.as_file().metadata()?.len() as usize),
            Vec::from_iter(sites).join(" and ")
        ));
    }
    let replay =
        text::shell_line(["tpgate", "replay", &to.to_string_lossy(), "--rank", &rank.to_string()]);
    lines.push(match excerpt {
        Some(_) => format!("replay it anywhere with: {}", printable(&replay)),
        None => format!(
            "it has no weights, since the run captured no tensors; replay it with: {} --model MODEL",
            printable(&replay)
        ),
    });
    lines.insert(
        0,
        write(
            to,
            &files,
            Contents { case: cause.case.clone(), checkpoint: excerpt, recording: None },
        )?,
    );
    Ok(lines)
}
