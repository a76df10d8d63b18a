//! Replacements for the filters, tests and string methods in which minijinja differs from Python, so that
//! a chat template renders as it does in transformers.

use std::{borrow::Cow, fmt::Write as _, sync::LazyLock};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Kwargs, ValueKind},
};
use regex::{Captures, Regex};
use serde_json::Value as Json;

pub fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Whether Python counts `c` as whitespace. Unlike Rust, it includes the four ASCII separator
/// characters.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn trim(text: String, characters: Option<String>) -> String {
    text.trim_matches(|c| characters.as_ref().map_or(is_space(c), |own| own.contains(c))).into()
}

/// In Jinja, strings, dicts and undefined values are iterable and are sequences, and none is not.
pub fn is_iterable(value: &Value) -> bool {
    !(value.is_none() || is_number(value))
}

pub fn is_number(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
}

pub fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    const BREAKS: &str = "\n\r\x0b\x0c\x1c\x1d\x1e\u{85}\u{2028}\u{2029}";
    Ok(match (value.as_str(), name, args) {
        (Some(text), "strip", []) => text.trim_matches(is_space).into(),
        (Some(text), "lstrip", []) => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip", []) => text.trim_end_matches(is_space).into(),
        (Some(text), "split", []) => text.split(is_space).filter(|it| !it.is_empty()).collect(),
        (Some(text), "splitlines", []) => {
            text.replace("\r\n", "\n").split_terminator(|c| BREAKS.contains(c)).collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    })
}

/// Python's `str` of a value. It differs from minijinja's in the exponents of floats.
pub fn string(state: &State, value: &Value) -> Result<Value, Error> {
    static STRING_OR_FLOAT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[0-9.]+e-?[0-9]+"#)
            .expect("a fixed pattern")
    });
    let own = minijinja::filters::string(state, value)?;
    let as_python = |text: &str| text.parse().map_or_else(|_| text.to_owned(), float);
    Ok(match (value.kind(), own.as_str()) {
        (ValueKind::Number, Some(text)) if !value.is_integer() => as_python(text).into(),
        (ValueKind::Seq | ValueKind::Map, Some(text)) => {
            STRING_OR_FLOAT.replace_all(text, |found: &Captures| as_python(&found[0])).into()
        }
        _ => own,
    })
}

/// Rewrites the `Infinity` and `NaN` that Python puts in JSON, in the form that transformers 5 saves.
pub fn standard_json(text: &str) -> Cow<'_, str> {
    static STRING_OR_CONSTANT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("a fixed pattern")
    });
    STRING_OR_CONSTANT.replace_all(text, |found: &Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        constant => format!(r#"{{"__float__":"{constant}"}}"#),
    })
}

/// Formats a value as Python's `json.dumps` does: keys keep their order, separators are followed by
/// a space, and HTML characters are not escaped.
pub fn tojson(value: Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let usual = vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual);
    let [comma, colon] = separators.try_into().map_err(|_| invalid("separators must be a pair"))?;
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let mut json = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(JsonFormatter { indent, comma, colon, ascii }.value(&json, 0))
}

struct JsonFormatter {
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
}

impl JsonFormatter {
    fn value(&self, json: &Json, depth: usize) -> String {
        let (brackets, items): (_, Vec<String>) = match json {
            Json::Array(items) => {
                (["[", "]"], items.iter().map(|item| self.value(item, depth + 1)).collect())
            }
            Json::Object(pairs) => {
                let pair = |(key, item): (&String, _)| {
                    self.string(key) + &self.colon + &self.value(item, depth + 1)
                };
                (["{", "}"], pairs.iter().map(pair).collect())
            }
            Json::String(text) => return self.string(text),
            Json::Number(number) if number.is_f64() => {
                return float(number.as_f64().unwrap_or_default());
            }
            scalar => return scalar.to_string(),
        };
        let line = |depth: usize| match self.indent {
            Some(width) if !items.is_empty() => format!("\n{}", " ".repeat(width * depth)),
            _ => String::new(),
        };
        let body = items.join(&(self.comma.clone() + &line(depth + 1)));
        [brackets[0], &line(depth + 1), &body, &line(depth), brackets[1]].concat()
    }

    fn string(&self, text: &str) -> String {
        let mut out = String::new();
        for c in Json::from(text).to_string().chars() {
            if !self.ascii || c < '\u{7f}' {
                out.push(c);
                continue;
            }
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        }
        out
    }
}

/// Formats a float as Python does, with an exponent that has a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, power)) = text.split_once('e') else { return text };
    let Ok(power) = power.parse::<i32>() else { return text };
    format!("{digits}e{power:+03}")
}
