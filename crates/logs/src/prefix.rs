//! Parses the prefixes that CI systems and launchers add to a line: time stamps, colour codes, and
//! the tag that names the rank.

use std::{borrow::Cow, path::Path, sync::LazyLock};

use regex::Regex;
use tpgate_base::ids::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    OpenMpi,
    Mpich,
    Slurm,
    Torchrun,
    Vllm,
    DeepSpeed,
    Sglang,
}

impl Launcher {
    /// Whether it tags each piece of output that it reads, even one that is not a whole line.
    pub fn tags_pieces(self) -> bool {
        matches!(self, Self::OpenMpi | Self::Mpich | Self::Torchrun)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tag {
    pub launcher: Launcher,
    pub rank: Rank,
    /// Only Open MPI says which stream a line came from.
    pub on_stdout: bool,
}

static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]_][^\x07\x1b]*(?:\x07|\x1b\\)|\([A-Z0-9])").unwrap()
});

/// The job, the step and the time, which `gh run view` puts before each line.
static CI_STEP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[^\t\[]+\t[^\t]+\t[0-9]{4}-\S+Z ").unwrap());

static STAMPS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^
        (?: \s* \[? (?:[A-Z][a-z]{2}\x20+){2} [0-9]{1,2} \x20 [0-9:]{8} \x20 [0-9]{4} \]?   # Open MPI
            (?: <std[a-z]+>: )?
          | \s* \[? (?: [0-9]{4}[-/][0-9]{2}[-/][0-9]{2}[T\x20] | [A-Z][a-z]{2} \x20+ [0-9]{1,2}\x20 )?
            [0-9]{2}:[0-9]{2}:[0-9]{2} (?:[.,][0-9]+)? (?: Z | [+-][0-9]{2}:?[0-9]{2} )? \]?
            (?: \x20 [0-9a-f]{2}[OE][\x20+] | \x20 std(?:out|err) \x20 [FP] )?   # GitLab, Kubernetes
        )* \s*";
    Regex::new(pattern).unwrap()
});

static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^ (?:
          \[ (?:[^\],\s]+,)? ([0-9]{1,9}) \] (?:\[[^\]]*\])? <std(?:out|err|diag)> :?
        | \[ ([0-9]{1,9}) \] \x20
        | ([0-9]{1,9}) : \x20
        | \[ [A-Za-z_]+ ([0-9]{1,9}) \] :
        # vLLM and Ray put the names of the processes that a line passes through before its worker's.
        | (?: \( [^()]* pid=[0-9]+ [^()]* \) \x20 )*?
          \( (?: Worker (?:_[A-Z]+[0-9]+)*? _TP | VllmWorker (?: - | \x20 rank= | \x20 TP ) ) ([0-9]{1,9})
          (?: _[A-Z]+[0-9]+ )* \x20 pid=[0-9]+ \) \x20
        | \[INFO\] \x20 \[ [^\]]* :log_dist \] \x20 \[ Rank \x20 ([0-9]{1,9}) \] \x20
        # SGLang's bracket opens before the time stamp.
        | (?: [A-Z_]+[0-9]+ \x20 )* TP ([0-9]{1,9}) (?: \x20 [A-Z_]+[0-9]+ )* \] \x20 )";
    Regex::new(pattern).unwrap()
});

/// The name of a container before a line of Docker Compose, or of a host before one of pdsh.
static ORIGIN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^ (?: (?<replica> [\w.-]+ [-_] [0-9]+ ) \x20+ \| | [a-z][\w.-]* \x20+ \|
        | (?: localhost | [\w.-]* [0-9.-] [\w.-]* ) : ) \x20";
    Regex::new(pattern).unwrap()
});

/// What vLLM's logger puts between the worker's name and the message.
static VLLM_HEADER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:INFO|DEBUG) [0-9-]+ [0-9:.]+ \[[^\]]+:[0-9]+\] ").unwrap());

/// The part of a line's text that may be a report, such as a receipt.
pub fn without_log_header(tag: Option<Tag>, text: &str) -> &str {
    let header = tag.and_then(|_| VLLM_HEADER.find(text));
    &text[header.map_or(0, |header| header.end())..]
}

pub fn without_colour(line: &str) -> Cow<'_, str> {
    if line.contains('\x1b') { ESCAPES.replace_all(line, "") } else { line.into() }
}

/// Skips a line's time stamps and the name of its host or container, and returns its parsed tag,
/// that tag's text, and the rest of the line.
pub fn split(line: &str) -> (Option<Tag>, &str, &str) {
    let (tag, written, mut body) = split_once(line);
    // A second tag for the same rank says nothing new. One for another rank may be an echo.
    while let Some(tag) = tag
        && let (Some(inner), _, rest) = split_at_tag(body)
        && inner.rank == tag.rank
        && !(tag.launcher == inner.launcher && tag.launcher == Launcher::OpenMpi)
    {
        body = rest;
    }
    (tag, written, body)
}

fn split_once(line: &str) -> (Option<Tag>, &str, &str) {
    // Any text can be a step's name, so a tag at the start of the line is looked for first.
    let own @ (tag, ..) = split_after_origin(line);
    CI_STEP
        .find(line)
        .filter(|_| tag.is_none())
        .map_or(own, |it| split_after_origin(&line[it.end()..]))
}

fn split_after_origin(line: &str) -> (Option<Tag>, &str, &str) {
    let own @ (tag, _, rest) = split_at_tag(line);
    let Some(origin) = ORIGIN.captures(rest).filter(|_| tag.is_none()) else { return own };
    let inner @ (tag, ..) = split_at_tag(&rest[origin[0].len()..]);
    // Without a tag, the name may well be the start of a message, as in `python3: not found`.
    let is_tagged = tag.is_some_and(|tag| tag.launcher != Launcher::Slurm);
    if is_tagged || origin.name("replica").is_some() { inner } else { own }
}

/// Like [`split`], but only time stamps may come before the tag.
pub fn split_at_tag(line: &str) -> (Option<Tag>, &str, &str) {
    use Launcher::*;
    let (stamps, rest) = line.split_at(STAMPS.find(line).map_or(0, |stamps| stamps.end()));
    let tagged = TAG.captures(rest).and_then(|found| {
        let launchers = [OpenMpi, Mpich, Slurm, Torchrun, Vllm, DeepSpeed, Sglang];
        let mut groups = launchers.into_iter().zip(found.iter().skip(1));
        let (launcher, rank) = groups.find_map(|(launcher, rank)| Some((launcher, rank?)))?;
        if launcher == Sglang && !stamps.contains('[') {
            return None;
        }
        let (rank, (written, body)) =
            (Rank(rank.as_str().parse().ok()?), rest.split_at(found[0].len()));
        Some((Some(Tag { launcher, rank, on_stdout: written.contains("<stdout>") }), written, body))
    });
    tagged.unwrap_or((None, "", rest))
}

/// The rank that a file is named for: `rank-2.log`, or `rank.2/stderr`.
pub fn rank_of_file(path: &Path) -> Option<Rank> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:^|[/._-])rank[._-]?([0-9]{1,9})(?:\.[^/]*|/std(?:out|err)[^/]*)?$").unwrap()
    });
    NAMED.captures(path.to_str()?)?[1].parse().ok().map(Rank)
}

#[cfg(test)]
pub mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    pub const STAMPED: &[&str] = &[
        "",
        "2026-12-25T03:00:00.1234567Z ",
        "nightly (4)\tRun the engine\t2026-12-25T03:00:00.1234567Z ",
        "2026-12-25T03:00:00.123456Z 01E ",
        "2026-12-25T03:00:00.123+01:00 stderr F ",
        "[2026-12-25T03:00:00.123Z] ",
        "2026-12-25 03:00:00,123 ",
        "03:00:00  ",
        "[03:00:00] Fri Dec  5 03:00:00 2026",
        "[Fri Dec 25 03:00:00 2026]<stderr>: ",
        "Dec 25 03:00:00 ",
        "\x1b[0K\x1b[32;1m",
        "\x1b_bk;t=1798167600000\x07",
    ];
    pub const TAGGED: &[&str] = &[
        "[1,R]<stderr>:",
        "[1,R]<stderr>: ",
        "[prterun-node07-4242@1,R]<stderr>: ",
        "[1,R][node07:4242]<stderr>: ",
        "[R]<stderr>: ",
        "[R] ",
        "R: ",
        "  R: ",
        "[defaultR]:",
        "[rankR]:",
        "(Worker_TPR pid=311) ",
        "(Worker_TPR_EP7 pid=311) ",
        "(EngineCore_DP0 pid=9) (Worker_PP0_TPR pid=311) ",
        "(Worker pid=311) (Worker_TPR pid=311) ",
        "(Worker_TPR pid=311) (Worker_TPR pid=311) ",
        "(RayWorkerWrapper pid=5, ip=10.0.0.2) (Worker_TPR pid=311) ",
        "[defaultR]:[rankR]: ",
        "(VllmWorker-R pid=311) ",
        "(VllmWorker rank=R pid=311) ",
        "[2026-12-26 03:00:01 TPR] ",
        "[2026-12-26 03:00:01 DP0 TPR EP7] ",
        "node07: [rankR]: ",
        "engine-1  | [1,R]<stderr>:",
    ];

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn the_first_tag_gives_the_rank_under_any_stamp(
            stamp in select(STAMPED), tag in select(TAGGED), rank in 0..5000usize,
            later in select(TAGGED), words in "[a-z][a-z =]{0,20}",
        ) {
            let body = later.trim_start().replace('R', "7777") + &words;
            let line = format!("{stamp}{}{body}\x1b[0m", tag.replace('R', &rank.to_string()));
            let line = without_colour(&line);
            let (found, _, text) = split(&line);
            let found = found.map(|tag| tag.rank);
            prop_assert_eq!((found, text.trim_start()), (Some(Rank(rank)), &*body));
        }

        #[test]
        fn a_tag_after_other_words_is_not_a_tag(
            words in "[a-z]{1,9}[ :\"]", tag in select(TAGGED),
        ) {
            // Letters before the name of a host or container only make that name longer.
            prop_assume!(!tag.starts_with(char::is_lowercase) || words.ends_with('"'));
            prop_assert_eq!(split(&(words + &tag.replace('R', "3"))).0, None);
        }
    }

    #[test]
    fn a_file_gives_a_rank_only_by_its_own_name() {
        let rank = |path| rank_of_file(Path::new(path)).map(|rank| rank.0);
        assert_eq!(rank("logs/1/rank.02/stderr"), Some(2));
        assert_eq!(rank("engine-rank3.err.log"), Some(3));
        assert_eq!(rank("rank1/engine.log"), None);
        assert_eq!(rank("frank2.log"), None);
    }
}
