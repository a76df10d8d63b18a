//! Chat templates, rendered as transformers' Jinja environment renders them.

use std::{io, sync::LazyLock};

use anyhow::{Result, anyhow};
use jiff::civil::DateTime;
use minijinja::{Environment, Error, ErrorKind, syntax::SyntaxConfig, value::Serde};
use regex::Regex;
use serde_json::{Map, Value as Json, json};

use super::python::{self, invalid};

/// The limit on the steps that rendering may take. minijinja also counts a step for every 64 bytes
/// that it produces, so this limits memory as well as time. It is enough for a template to copy the
/// longest prompt 30 times.
const MAX_STEPS: u64 = 4_000_000;

/// A conversation for a chat template to format.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Json>,
    pub tools: Option<Vec<Json>>,
    /// The template's `enable_thinking`, which is undefined if this is `None`.
    pub thinking: Option<bool>,
    /// What `strftime_now` prints.
    pub now: DateTime,
}

/// The local date and time.
pub fn now() -> DateTime {
    jiff::ZonedDateTime::now().datetime()
}

pub fn render(source: &str, special: &Map<String, Json>, chat: &Chat) -> Result<String> {
    let now = chat.now;
    // transformers drops a message's null keys, such as the `content` of a tool call.
    let mut messages = chat.messages.clone();
    for message in messages.iter_mut().filter_map(Json::as_object_mut) {
        message.retain(|_, value| !value.is_null());
    }
    let mut context = special.clone();
    context.insert("messages".into(), messages.into());
    context.insert("tools".into(), json!(chat.tools));
    context.insert("add_generation_prompt".into(), true.into());
    context.insert("documents".into(), Json::Null);
    context.extend(chat.thinking.map(|on| ("enable_thinking".to_owned(), on.into())));

    // transformers adds a `generation` tag, which marks the assistant's text and renders its body
    // unchanged. minijinja lacks it, so it is replaced with a `with` block, which renders the same.
    static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a fixed pattern")
    });
    let source = GENERATION.replace_all(source, "${1}${2}with${3}");
    // Jinja normalises line endings, even in a template that came from a JSON string.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");

    let mut out = LimitedWriter(Vec::new());
    let mut run = || -> Result<(), Error> {
        let mut env = Environment::new();
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        env.set_fuel(Some(MAX_STEPS));
        env.set_unknown_method_callback(python::method);
        env.add_filter("tojson", python::tojson);
        env.set_formatter(|out, state, value| {
            Ok(write!(out, "{}", python::string(state, value)?)?)
        });
        env.add_filter("string", python::string);
        env.add_filter("trim", python::trim);
        env.add_test("iterable", python::is_iterable);
        env.add_test("sequence", python::is_iterable);
        env.add_test("number", python::is_number);
        env.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        env.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, now).map_err(invalid)
        });
        env.template_from_str(&source)?.render_captured_to(Serde(&context), &mut out).map(drop)
    };
    run().map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => anyhow!("the template runs past the limit of {MAX_STEPS} steps"),
        ErrorKind::WriteFailure => anyhow!("the template prints more than the limit on a prompt"),
        _ => anyhow!("the template cannot be rendered: {error}"),
    })?;
    Ok(String::from_utf8(out.0)?)
}

struct LimitedWriter(Vec<u8>);

impl io::Write for LimitedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > tpgate_base::files::MAX_PROMPT_BYTES + (1 << 20) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
