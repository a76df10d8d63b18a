//! Finds a failure in a JSON object: a structured log record, a server's reply or a result. Only
//! the fields that report on the job are read, since the others may hold a prompt or a setting.

use serde_json::{Map, Value};

use super::find_in_text;
use crate::log::ProblemKind;

type Record = Map<String, Value>;

const LEVEL_KEYS: &[&str] = &["level", "levelname", "severity", "lvl"];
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

pub fn failure(record: &Record) -> Option<ProblemKind> {
    let mild = says(record, LEVEL_KEYS, &["trace", "debug", "info", "warn", "warning"]);
    let messages = || values(record, MESSAGE_KEYS).filter_map(Value::as_str);
    let mut lines = messages().flat_map(str::lines);
    if let Some((kind, _)) = lines.find_map(|line| find_in_text(line.trim(), false, mild)) {
        return Some(kind);
    }
    if values(record, EXIT_CODE_KEYS).filter_map(Value::as_i64).any(|code| code != 0)
        || values(record, &["oomkilled"]).any(|killed| killed == true)
    {
        return Some(ProblemKind::RankDeath);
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
        return Some(ProblemKind::Error);
    }
    record.values().filter(|_| !mild).find_map(nested_failure)
}

fn nested_failure(value: &Value) -> Option<ProblemKind> {
    match value {
        Value::Object(record) => failure(record),
        Value::Array(items) => items.iter().find_map(nested_failure),
        _ => None,
    }
}
