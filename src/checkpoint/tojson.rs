//! The `tojson` filter of chat templates.

use std::fmt::Write as _;

use minijinja::{Error, Value, value::Kwargs};
use serde_json::Value as Json;

use super::template::invalid;

/// Python's `json.dumps`: keys in their order, spaces after separators, no HTML escapes.
pub fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let usual = vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual);
    let [comma, colon] = separators.try_into().map_err(|_| invalid("separators must be a pair"))?;
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut json = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(Dumps { indent, comma, colon, ascii }.value(&json, 0))
}

struct Dumps {
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
}

impl Dumps {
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

/// Python pads an exponent to two digits and always gives it a sign.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
