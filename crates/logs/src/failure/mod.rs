//! Recognises the lines that show a failure, and those that show a job's clean end.
//!
//! A phrase alone does not decide. It does not count in a prompt or a model's text, in a count of
//! zero or in a setting, and most phrases do not count after a level such as `INFO` or `WARNING`.

mod patterns;
mod record;

use std::sync::LazyLock;

use patterns::*;
use regex::bytes::{Regex, RegexBuilder};

use crate::log::ProblemKind;

pub struct Failure {
    pub kind: ProblemKind,
    /// The offset in the text near which it is reported.
    pub start: usize,
    /// Whether it is beyond doubt, even if the job exited with 0.
    pub is_certain: bool,
}

/// A line that shows that a job ended well.
pub enum CleanEnding {
    TpgatePass,
    /// A shell, a scheduler or a CI system reported success.
    ExitCode,
}

fn compile(pattern: &str) -> Regex {
    // Without Unicode, a word boundary does not slow the search of text that is not ASCII.
    RegexBuilder::new(pattern).unicode(false).dfa_size_limit(8 << 20).build().unwrap()
}

fn any_of(phrases: &[&str]) -> Regex {
    let expand = |phrase: &&str| match phrase.strip_prefix('^') {
        Some(rest) => format!("{CLAUSE_START}{rest}"),
        None => (*phrase).to_owned(),
    };
    let pattern = phrases.iter().map(expand).collect::<Vec<_>>().join("|");
    compile(&pattern.replace("<text field>", TEXT_FIELD))
}

macro_rules! regex {
    ($phrases:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| any_of($phrases));
        &*REGEX
    }};
}

/// A quick filter for whole lines, with their prefixes. If it is false, neither [`find`] nor
/// [`clean_ending`] would find anything in the line, unless it holds JSON.
pub fn may_be_in(line: &str) -> bool {
    static UNANCHORED: LazyLock<Regex> = LazyLock::new(|| {
        let all = [FATAL_ERRORS, ERRORS, FATAL_ENDINGS, ENDINGS, CLEAN_ENDINGS, TPGATE_PASS];
        let phrases = all.concat().into_iter().map(|phrase| phrase.trim_start_matches('^'));
        compile(&phrases.collect::<Vec<_>>().join("|").replace(r"\A", "").replace('$', ""))
    });
    UNANCHORED.is_match(line.as_bytes())
}

/// Searches the text that follows a line's prefix. `on_stdout` is whether the launcher says that
/// it came from there.
pub fn find(text: &str, on_stdout: bool) -> Option<Failure> {
    match record::parse(text) {
        Some(record) => record::failure(&record).map(|failure| Failure { start: 0, ..failure }),
        None => find_in_text(text, on_stdout, false),
    }
}

/// `mild` is whether the text is known to have a level below an error.
fn find_in_text(text: &str, on_stdout: bool, mild: bool) -> Option<Failure> {
    if !may_be_in(text) || regex!(HARMLESS_LINES).is_match(text.as_bytes()) {
        return None;
    }
    let mut text = blanked(regex!(HARMLESS_PHRASES), text.into());
    // Any two of these signs mark a sentence that the model wrote.
    let signs =
        [on_stdout, regex!(SENTENCE_STARTS).is_match(&text), regex!(EXPLANATIONS).is_match(&text)];
    let prose = signs.into_iter().filter(|&sign| sign).count() >= 2;
    if prose {
        text = blanked(regex!(QUOTATIONS), text);
    }
    // From this offset on, only a fatal phrase counts.
    let mild_from = match mild || prose || regex!(RECOVERIES).is_match(&text) {
        true => 0,
        false => regex!(MILD_LEVELS).find(&text).map_or(text.len(), |level| level.start()),
    };
    // Endings go first, since supervisors report them as errors, and they are seldom the cause.
    [
        (ProblemKind::RankDeath, regex!(FATAL_ENDINGS), text.len()),
        (ProblemKind::Error, regex!(FATAL_ERRORS), text.len()),
        (ProblemKind::RankDeath, regex!(ENDINGS), mild_from),
        (ProblemKind::Error, regex!(ERRORS), mild_from),
    ]
    .into_iter()
    .find_map(|(kind, phrases, limit)| {
        let start = phrases.find(&text)?.start();
        (start < limit).then(|| Failure {
            kind,
            start,
            is_certain: regex!(CERTAIN).is_match(&text),
        })
    })
}

/// Overwrites the words of each match. Offsets stay as they were, and so does the punctuation, which
/// may belong to a phrase beside the match.
fn blanked(phrases: &Regex, mut text: Vec<u8>) -> Vec<u8> {
    let found: Vec<_> = phrases.find_iter(&text).map(|found| found.range()).collect();
    for at in found.into_iter().flatten() {
        if text[at].is_ascii_alphanumeric() {
            text[at] = b'~';
        }
    }
    text
}

/// Whether a line says that a process is waiting for another, shows that the job goes on, or neither.
pub fn is_waiting(line: &str) -> Option<bool> {
    let is_quoted = || !regex!(WAITS).is_match(&blanked(regex!(HARMLESS_PHRASES), line.into()));
    let waits = regex!(WAITS).is_match(line.as_bytes()) && !is_quoted();
    (waits || !regex!(IDLE_LINES).is_match(line.as_bytes())).then_some(waits)
}

fn is_text_field(name: &str) -> bool {
    regex!(&[r"\A(?:<text field>|messages|choices|inputs?|query|question)$"])
        .is_match(name.as_bytes())
}

pub fn clean_ending(text: &str) -> Option<CleanEnding> {
    if regex!(TPGATE_PASS).is_match(text.as_bytes()) {
        return Some(CleanEnding::TpgatePass);
    }
    let stated = regex!(CLEAN_ENDINGS).is_match(text.as_bytes())
        && !regex!(HARMLESS_LINES).is_match(text.as_bytes())
        && regex!(CLEAN_ENDINGS).is_match(&blanked(regex!(HARMLESS_PHRASES), text.into()));
    stated.then_some(CleanEnding::ExitCode)
}
