//! Prints and formats text, and escapes users' text for terminals, shells, file names and receipts.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::ids::Rank;

/// Writes lines to stdout. Unlike `println!`, it ignores a closed pipe, where a panic would replace
/// the exit code.
pub fn print(lines: &str) {
    let _ = io::Write::write_all(&mut io::stdout(), format!("{lines}\n").as_bytes());
}

/// Writes lines to stderr in a single write, so that ranks' lines cannot mix.
pub fn print_error(lines: &str) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("{lines}\n").as_bytes());
}

/// Escapes control characters and bidirectional overrides, so that the text cannot break its line
/// or alter the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        if c.is_control() || invisible {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Percent-encodes a name, so that it has no spaces and is safe to use as a file name.
pub fn word(name: &str) -> String {
    const FIRST: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');
    // A name that began with one of these would be a hidden file, or would look like a flag.
    const LATER: &AsciiSet = &FIRST.remove(b'.').remove(b'-');
    let (first, later) = name.as_bytes().split_at(name.len().min(1));
    percent_encode(first, FIRST).chain(percent_encode(later, LATER)).collect()
}

/// Quotes one argument for a POSIX shell, on one line.
pub fn shell_word(argument: &str) -> String {
    if printable(argument) == argument {
        return shlex::try_quote(argument).unwrap_or_default().into_owned();
    }
    let octal: String = argument.bytes().map(|byte| format!("\\{byte:03o}")).collect();
    format!("$'{octal}'")
}

pub fn shell_line<S: AsRef<str>>(arguments: impl IntoIterator<Item = S>) -> String {
    arguments.into_iter().map(|part| shell_word(part.as_ref())).collect::<Vec<_>>().join(" ")
}

pub fn shorten(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Formats a list of ranks, such as "rank 2", "ranks 0, 1 and 3" or "ranks 0-511 and 513". A long
/// list is truncated, so the text is short at any world size.
pub fn ranks(ranks: &[Rank]) -> String {
    const MAX_PARTS: usize = 8;
    let mut parts = Vec::new();
    for run in ranks.chunk_by(|a, b| a.0 + 1 == b.0) {
        match run {
            [first, _, _, .., last] => parts.push(format!("{first}-{last}")),
            _ => parts.extend(run.iter().map(Rank::to_string)),
        }
    }
    if parts.len() > MAX_PARTS {
        parts.truncate(MAX_PARTS);
        parts.push(format!("others ({} in all)", ranks.len()));
    }
    match (ranks, parts.split_last()) {
        (_, None) => "no rank".to_owned(),
        ([only], _) => format!("rank {only}"),
        (_, Some((last, []))) => format!("ranks {last}"),
        (_, Some((last, rest))) => format!("ranks {} and {last}", rest.join(", ")),
    }
}

/// Describes each setting in which `own` differs from `other`.
pub fn differences(
    own: &BTreeMap<String, String>,
    other: &BTreeMap<String, String>,
) -> Vec<String> {
    let mut keys = BTreeSet::from_iter(own.keys().chain(other.keys()));
    keys.retain(|key| own.get(*key) != other.get(*key));
    let shown = |value: Option<&String>| shorten(value.map_or("absent", |it| it), 60);
    // `rope` is a list of frequencies, which says nothing to a reader.
    let explains_rope = keys.iter().any(|key| ["rope_theta", "head_dim"].contains(&key.as_str()));
    let line = |key: &String| match key.as_str() {
        "rope" if explains_rope => None,
        "rope" => Some("`rope_scaling` or `rope_parameters` gives other frequencies".to_owned()),
        _ => Some(format!("`{key}` is {} and not {}", shown(own.get(key)), shown(other.get(key)))),
    };
    keys.into_iter().filter_map(line).collect()
}

pub fn bytes(count: usize) -> String {
    indicatif::HumanBytes(count as u64).to_string()
}

/// The known name that `unknown` could be a misspelling of, if there is one.
pub fn nearest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distance =
        |name: &str| strsim::damerau_levenshtein(&unknown.to_lowercase(), &name.to_lowercase());
    let is_near = |name: &&str| distance(name) <= (name.len().max(unknown.len()) / 3).clamp(1, 4);
    known.into_iter().filter(is_near).min_by_key(|name| distance(name))
}

/// Advice on an unknown key: the nearest known one if any is near, and otherwise all of them.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    advise(unknown, Vec::from_iter(known), |key| format!("`{key}`"))
}

/// Like [`suggest`], for a name that the user chose, such as a case's.
pub fn suggest_name<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    advise(unknown, Vec::from_iter(known), |name| format!("{name:?}"))
}

fn advise(unknown: &str, known: Vec<&str>, quote: fn(&str) -> String) -> String {
    match nearest(unknown, known.iter().copied()) {
        Some(name) => format!("did you mean {}?", quote(name)),
        None => format!("use one of: {}", printable(&shorten(&known.join(", "), 700))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_is_near_is_guessed() {
        let advice = |name| suggest(name, ["name", "top_k", "max_new_tokens"]);
        assert_eq!(advice("max_tokens"), "did you mean `max_new_tokens`?");
        assert_eq!(advice("Nmae"), "did you mean `name`?");
        assert_eq!(advice("messages"), "use one of: name, top_k, max_new_tokens");
    }

    #[test]
    fn a_hostile_name_becomes_one_harmless_word() {
        assert_eq!(word("../a b\n=é"), "%2E.%2Fa%20b%0A%3D%C3%A9");
        assert_eq!(word("qwen3-0.6b_x"), "qwen3-0.6b_x");
        assert_eq!(printable("a\n\u{1b}[2J é"), "a\\n\\u{1b}[2J é");
    }

    #[test]
    fn rank_lists_stay_short() {
        assert_eq!(ranks(&[Rank(0), Rank(1), Rank(3)]), "ranks 0, 1 and 3");
        assert_eq!(ranks(&Rank::all(1024).collect::<Vec<_>>()), "ranks 0-1023");
        assert!(ranks(&Rank::all(1024).step_by(2).collect::<Vec<_>>()).len() < 70);
    }
}
