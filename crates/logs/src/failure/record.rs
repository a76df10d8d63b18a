//! Finds a failure in a JSON object: a structured log record, a server's reply or a result. Only
//! the fields that report on the job are read in full, since the others may hold a setting. A fatal
//! phrase counts in any field that does not quote a prompt or an answer.

use serde_json::{Map, Value};

use super::{Failure, find_in_text, is_text_field};
use crate::log::ProblemKind;

type Record = Map<String, Value>;

const LEVEL_KEYS: &[&str] = &["level", "levelname", "severity", "lvl"];
const MILD: &[&str] = &["trace", "debug", "info", "warn", "warning"];
const MESSAGE_KEYS: &[&str] = &["message", "msg", "log", "event", "detail", "reason", "stderr"];
const ERROR_KEYS: &[&str] = &["error", "err", "exception", "exc_info", "traceback"];
const STATUS_KEYS: &[&str] = &["status", "object", "finish_reason"];
const EXIT_CODE_KEYS: &[&str] = &["exit_code", "exitcode", "returncode"];

pub fn parse(text: &str) -> Option<Record> {
    text.starts_with('{').then(|| serde_json::from_str(text).ok())?
}

fn is_among(words: &[&str], word: &str) -> bool {
    words.iter().any(|known| known.eq_ignore_ascii_case(word))
}

fn values<'a>(record: &'a Record, keys: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    record.iter().filter(|(key, _)| is_among(keys, key)).map(|(_, value)| value)
}

fn says(record: &Record, keys: &[&str], words: &[&str]) -> bool {
    values(record, keys).filter_map(Value::as_str).any(|value| is_among(words, value))
}

pub fn failure(record: &Record) -> Option<Failure> {
    let found = [reported(record), fatal_in_any_field(record)].into_iter().flatten();
    found.min_by_key(|failure| !failure.is_certain)
}

/// The first failure in a text of several lines, or else the first that is beyond doubt.
fn in_lines(text: &str, mild: bool) -> Option<Failure> {
    let found = text.lines().filter_map(|line| find_in_text(line.trim(), false, mild));
    found.min_by_key(|failure| !failure.is_certain)
}

fn fatal_in_any_field(record: &Record) -> Option<Failure> {
    fn in_value(value: &Value) -> Option<Failure> {
        match value {
            Value::String(text) => {
                in_lines(text, true).or_else(|| in_lines(text, false).filter(|it| it.is_certain))
            }
            Value::Object(record) => fatal_in_any_field(record),
            // A list of texts may be a setting, such as the errors after which to try again.
            Value::Array(items) => items.iter().find_map(|item| match item {
                Value::String(text) => in_lines(text, true),
                _ => in_value(item),
            }),
            _ => None,
        }
    }
    let is_mild = says(record, LEVEL_KEYS, MILD);
    let others = record.iter().filter(|(key, _)| !is_text_field(key));
    others
        .filter(|(key, _)| !(is_mild && is_among(MESSAGE_KEYS, key)))
        .find_map(|it| in_value(it.1))
}

fn reported(record: &Record) -> Option<Failure> {
    let of_kind = |kind| Some(Failure { kind, start: 0, is_certain: false });
    let mild = says(record, LEVEL_KEYS, MILD);
    let messages = || values(record, MESSAGE_KEYS).filter_map(Value::as_str);
    if let Some(failure) = messages().find_map(|message| in_lines(message, mild)) {
        return Some(failure);
    }
    if values(record, EXIT_CODE_KEYS).filter_map(Value::as_i64).any(|code| code != 0)
        || values(record, &["oomkilled"]).any(|killed| killed == true)
    {
        return of_kind(ProblemKind::RankDeath);
    }
    let describes_error = |value: &Value| match value {
        Value::String(text) => !is_among(&["", "none", "null", "ok", "success"], text),
        Value::Object(fields) => values(fields, MESSAGE_KEYS).next().is_some(),
        _ => false,
    };
    // A level without a message is a logger's setting.
    let has_error_level = says(record, LEVEL_KEYS, &["error", "fatal", "critical", "panic"])
        && messages().next().is_some();
    let failed = has_error_level
        || values(record, ERROR_KEYS).any(describes_error)
        || says(record, STATUS_KEYS, &["error", "failed", "failure", "abort"]);
    if failed && !mild {
        return of_kind(ProblemKind::Error);
    }
    record.values().filter(|_| !mild).find_map(nested_failure)
}

fn nested_failure(value: &Value) -> Option<Failure> {
    match value {
        Value::Object(record) => reported(record),
        Value::Array(items) => items.iter().find_map(nested_failure),
        _ => None,
    }
}
