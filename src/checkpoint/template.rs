//! Chat templates, rendered as transformers' Jinja environment renders them.

use std::{fmt::Write as _, io, sync::LazyLock};

use anyhow::{Result, anyhow};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use regex::Regex;
use serde_json::{Map, Value as Json, json};

/// Far more than any real template needs for one message.
const MOST_STEPS: u64 = 2_000_000;

pub fn render(
    source: &str,
    special: &Map<String, Json>,
    message: &str,
    thinking: Option<bool>,
) -> Result<String> {
    let mut context = special.clone();
    context.insert("messages".into(), json!([{"role": "user", "content": message}]));
    context.insert("add_generation_prompt".into(), true.into());
    context.extend(["tools", "documents"].map(|key| (key.to_owned(), Json::Null)));
    context.extend(thinking.map(|on| ("enable_thinking".to_owned(), on.into())));

    // transformers' own tag, which marks the assistant's words and prints its body.
    static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a fixed pattern")
    });
    let source = GENERATION.replace_all(source, "${1}${2}with${3}");

    let mut out = Capped(Vec::new());
    let mut run = || -> Result<(), Error> {
        let mut env = Environment::new();
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        env.set_fuel(Some(MOST_STEPS));
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        env.add_filter("tojson", tojson);
        env.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        env.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
        });
        env.template_from_str(&source)?.render_captured_to(Serde(&context), &mut out).map(drop)
    };
    run().map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => anyhow!("the template runs past the limit of {MOST_STEPS} steps"),
        ErrorKind::WriteFailure => anyhow!("the template prints more than the limit on a prompt"),
        _ => anyhow!("the template cannot be rendered: {error}"),
    })?;
    Ok(String::from_utf8(out.0)?)
}

struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > crate::files::MOST_PROMPT_BYTES + (1 << 20) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`: keys in their order, spaces after separators, no HTML escapes.
fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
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
