//! Scans another engine's logs for receipts, JSON results and errors, and summarises them in a
//! [`Log`]. The judge decides whether they are correct.

mod answer;
mod failure;
mod lines;
pub mod log;
mod prefix;
mod reassembler;
mod receipt;
mod trtmc;

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use answer::Json;
use anyhow::{Context, Result};
use failure::{CleanEnding, Failure};
use lines::Line;
use prefix::{Launcher, Tag};
use reassembler::LineReassembler;
use receipt::{Origin, ParsedReceipt};
use regex::Regex;
use tpgate_base::{
    ids::Rank,
    text::{printable, shorten},
};
use trtmc::Report;

use crate::log::{Log, LogLocation, Problem, ProblemKind};

const MAX_PROBLEMS_PER_KIND: usize = 64;
/// A healthy engine may say once that it is waiting, as while its workers compile.
const MIN_WAITS: usize = 2;

static KV_CACHE_ROWS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:\[[a-z.]+\] )?KV cache rows=([0-9]+)(?: |$)").unwrap());
/// A quick first filter for receipts, cache sizes and JSON. Most lines have none of them and no
/// failure, and are skipped without being parsed.
static RELEVANT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[trtmc(?:\.pre|\.engine|-perf|\] Batched)|\[tpgate\.pr|KV cache rows=|\{")
        .unwrap()
});

/// Reads the files in order; `-` is stdin. A file that is named twice is read once, so that it
/// cannot pass for a repeat of the run.
pub fn read(paths: &[PathBuf]) -> Result<Log> {
    let mut log = Log::default();
    let mut seen = BTreeSet::new();
    for path in paths {
        if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            continue;
        }
        let read = if path == Path::new("-") {
            scan(&mut log, "stdin", None, io::stdin().lock())
        } else {
            let rank = prefix::rank_of_file(path).filter(|_| paths.len() > 1);
            File::open(path).and_then(|file| scan(&mut log, &path.to_string_lossy(), rank, file))
        };
        read.with_context(|| format!("{}: cannot read it", path.display()))?;
    }
    let mut others = std::mem::take(&mut log.other_receipts).into_iter();
    if log.receipts.entries.is_empty() {
        log.receipts = others.find(|lines| !lines.entries.is_empty()).unwrap_or_default();
    }
    Ok(log)
}

fn scan(log: &mut Log, name: &str, rank: Option<Rank>, source: impl Read) -> io::Result<()> {
    let at = LogLocation { file: printable(name).into(), line: 0 };
    let mut scanner = Scanner {
        log,
        at,
        rank,
        launcher: None,
        report_launcher: None,
        indented: None,
        reassembler: LineReassembler::default(),
        waits: None,
    };
    lines::each(source, |line| scanner.line(line))?;
    scanner.close_indented();
    if let Some((line, text, count)) = scanner.waits.take().filter(|waits| waits.2 >= MIN_WAITS) {
        scanner.at.line = line;
        let text = format!("the log ends with {count} lines that say: {text}");
        scanner.keep(ProblemKind::Error, None, &text, false);
    }
    for (rank, text) in std::mem::take(&mut scanner.reassembler.0) {
        if receipt::read(text.trim()).is_some() {
            scanner.add_problem(ProblemKind::TornReceipt, Some(rank), &text);
        }
    }
    Ok(())
}

struct Scanner<'a> {
    log: &'a mut Log,
    at: LogLocation,
    /// The rank of untagged lines.
    rank: Option<Rank>,
    /// The launcher whose tag was on the file's first receipt. It is `Some(None)` if that receipt
    /// had no tag.
    launcher: Option<Option<Launcher>>,
    /// The same for the other lines that report on a prefill.
    report_launcher: Option<Option<Launcher>>,
    /// A JSON object that spans several lines and is still open: the tag of its writer, and its
    /// text so far.
    indented: Option<(Option<Tag>, String)>,
    reassembler: LineReassembler,
    /// If the latest lines say that a process is waiting: the first one's number and text, and how
    /// many there are.
    waits: Option<(usize, String, usize)>,
}

impl Scanner<'_> {
    fn line(&mut self, line: Line) {
        self.log.lines += 1;
        let text = prefix::without_colour(line.text);
        match failure::is_waiting(&text) {
            Some(true) => {
                self.waits.get_or_insert_with(|| (line.number, text.to_string(), 0)).2 += 1
            }
            Some(false) => self.waits = None,
            None => {}
        }
        let idle = self.indented.is_none() && self.reassembler.0.is_empty();
        if idle && !RELEVANT.is_match(&text) && !failure::may_be_in(&text) {
            return;
        }
        self.at.line = line.number;
        if !line.at_start {
            if receipt::read(&text).is_some_and(|parsed| parsed != ParsedReceipt::Quoted) {
                self.add_problem(ProblemKind::TornReceipt, None, &text);
            }
            return self.find_failure(None, &text);
        }
        let (tag, body) = match prefix::split(&text) {
            (Some(tag), written, body) if tag.launcher.tags_pieces() => {
                let (writer, body) = self.reassembler.finish(tag, body);
                // Open MPI also repeats its tag in a long line, such as a JSON result.
                let repeats = writer == tag && tag.launcher == Launcher::OpenMpi;
                let written = written.to_owned() + if body.starts_with(' ') { " " } else { "" };
                (Some(writer), if repeats { body.replace(&written, "") } else { body })
            }
            (tag, _, body) => (tag, body.to_owned()),
        };
        // A progress bar's carriage returns start new text, but launchers put no tag after them.
        for part in body.split('\r').map(str::trim) {
            if !self.collect_indented(tag, part) {
                self.scan_text(tag, part);
            }
        }
    }

    fn rank(&self, tag: Option<Tag>) -> Option<Rank> {
        tag.map(|tag| tag.rank).or(self.rank)
    }

    /// Adds `text` to an indented JSON object if it starts or continues one, and returns whether it
    /// did.
    fn collect_indented(&mut self, tag: Option<Tag>, text: &str) -> bool {
        match &mut self.indented {
            Some((writer, json)) if *writer == tag && json.len() < lines::MAX_LINE_BYTES => {
                let member = text.starts_with(['"', '{', '}', ']'])
                    || text.trim_end_matches(',').parse::<f64>().is_ok()
                    || ["[", "null", "null,"].contains(&text);
                if member {
                    json.push_str(text);
                    if text == "}" && json.matches('{').count() <= json.matches('}').count() {
                        self.close_indented();
                    }
                }
                member
            }
            _ if text == "{" => {
                self.close_indented();
                self.indented = Some((tag, text.to_owned()));
                true
            }
            _ => false,
        }
    }

    fn close_indented(&mut self) {
        if let Some((tag, json)) = self.indented.take() {
            self.scan_text(tag, &json);
        }
    }

    fn scan_text(&mut self, tag: Option<Tag>, text: &str) {
        let rank = self.rank(tag);
        self.find_failure(tag, text);
        match answer::read(text) {
            // Generated text may contain anything, so a result is not searched for receipts.
            Some(Json::Answer(answer)) => {
                return self.log.answers.add(answer, 2 * text.len(), rank, 0, &self.at);
            }
            Some(Json::Torn) => self.add_problem(ProblemKind::TornAnswer, rank, text),
            None => {}
        }
        match failure::clean_ending(text) {
            // tpgate prints its verdict on stdout, which may have been put before its stderr.
            Some(CleanEnding::TpgatePass) if self.log.receipts.entries.is_empty() => {
                self.log.passed_before_receipts = true
            }
            Some(_) => self.log.ended_after_receipts = true,
            None => {}
        }
        // Engines write their reports to stderr. Text on stdout that looks like a report is part of
        // a prompt or an answer.
        let on_stdout = tag.is_some_and(|tag| tag.on_stdout);
        let text = prefix::without_log_header(tag, text);
        if let Some(report) = trtmc::read(text).filter(|_| !on_stdout) {
            return self.add_report(report, tag, text);
        }
        let rows = KV_CACHE_ROWS.captures(text).filter(|_| !on_stdout);
        if let Some(rows) = rows.and_then(|found| found[1].parse().ok()) {
            self.log.cache_rows.add(rows, 0, rank, 0, &self.at);
        }
        match receipt::read(text) {
            None => {}
            Some(ParsedReceipt::AfterPartialLine) => {
                self.add_problem(ProblemKind::TornReceipt, None, text)
            }
            Some(ParsedReceipt::Torn) if !on_stdout => {
                self.add_problem(ProblemKind::TornReceipt, rank, text)
            }
            Some(ParsedReceipt::Complete(prefill, origin)) if !on_stdout => {
                let launcher = tag.map(|tag| tag.launcher);
                let stated_rank = origin.as_ref().map(|origin| origin.rank);
                if *self.launcher.get_or_insert(launcher) != launcher
                    || rank.zip(stated_rank).is_some_and(|(rank, stated_rank)| rank != stated_rank)
                {
                    return self.add_problem(ProblemKind::MismatchedPrefix, rank, text);
                }
                self.log.ended_after_receipts = false;
                let run = origin.as_ref().map_or(0, |origin| origin.run);
                self.log.receipts.add(prefill, text.len(), stated_rank.or(rank), run, &self.at);
                if let Some(Origin { host_and_device, .. }) = origin {
                    self.log.devices.add(host_and_device, text.len(), stated_rank, 0, &self.at);
                }
            }
            Some(_) => drop(self.log.quoted_receipt.get_or_insert_with(|| self.at.clone())),
        }
    }

    fn add_report(&mut self, report: Report, tag: Option<Tag>, text: &str) {
        let (rank, launcher) = (self.rank(tag), tag.map(|tag| tag.launcher));
        // A line under another kind of prefix may be an echo, so it does not count for any rank.
        if *self.report_launcher.get_or_insert(launcher) != launcher {
            return;
        }
        let (log, at, size) = (&mut *self.log, &self.at, text.len());
        log.ended_after_receipts &= !log.receipts.entries.is_empty();
        match report {
            Report::Batched(prefill) => log.other_receipts[0].add(prefill, size, rank, 0, at),
            Report::Timed(prefill) => log.other_receipts[1].add(prefill, size, rank, 0, at),
            Report::Launches(count) => log.launches.add(count, size, rank, 0, at),
            Report::Ids(ids) => log.prompt_ids.add(ids, 2 * size, rank, 0, at),
        }
    }

    fn find_failure(&mut self, tag: Option<Tag>, text: &str) {
        if let Some(Failure { kind, start, is_certain }) =
            failure::find(text, tag.is_some_and(|tag| tag.on_stdout))
        {
            let shown = &text[text.floor_char_boundary(start.saturating_sub(100))..];
            self.keep(kind, self.rank(tag), shown, is_certain);
        }
    }

    fn add_problem(&mut self, kind: ProblemKind, rank: Option<Rank>, text: &str) {
        self.keep(kind, rank, text, true);
    }

    fn keep(&mut self, kind: ProblemKind, rank: Option<Rank>, text: &str, is_certain: bool) {
        let alike = |kept: &&Problem| (kept.kind, kept.is_certain) == (kind, is_certain);
        let kept = || self.log.problems.iter().filter(alike);
        if kept().all(|kept| kept.rank != rank) && kept().count() < MAX_PROBLEMS_PER_KIND {
            let text = printable(&shorten(text, 240));
            self.log.problems.push(Problem { kind, rank, at: self.at.clone(), text, is_certain });
        }
    }
}

#[cfg(test)]
mod tests;
