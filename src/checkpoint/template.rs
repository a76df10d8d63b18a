//! Chat templates, rendered as transformers' Jinja environment renders them.

use std::{
    io,
    sync::{LazyLock, mpsc},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::{Environment, Error, ErrorKind, syntax::SyntaxConfig, value::Serde};
use regex::Regex;
use serde_json::{Map, Value as Json, json};

/// Far more than any real template needs for one message.
const MOST_STEPS: u64 = 2_000_000;
const MOST_MEMORY: usize = 256 << 20;
const MOST_SECONDS: u32 = 5;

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
    let source = GENERATION.replace_all(source, "${1}${2}with${3}").into_owned();
    watched(move || evaluate(&source, &context))
}

/// Steps bound neither memory nor time: forty of them can double a string to a terabyte. Nothing
/// can stop the engine in mid-step, so it is left behind, and the error ends the process.
fn watched(work: impl FnOnce() -> Result<String> + Send + 'static) -> Result<String> {
    let resident = || -> Option<usize> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
        Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
    };
    let (sender, receiver) = mpsc::channel();
    let most = resident().map(|bytes| bytes + MOST_MEMORY);
    std::thread::Builder::new().stack_size(16 << 20).spawn(move || sender.send(work()))?;
    for _ in 0..MOST_SECONDS * 1000 {
        match receiver.recv_timeout(Duration::from_millis(1)) {
            Ok(rendered) => return rendered,
            Err(mpsc::RecvTimeoutError::Disconnected) => bail!("the template cannot be rendered"),
            Err(mpsc::RecvTimeoutError::Timeout) => ensure!(
                resident() <= most,
                "the template needs more than the limit of {}",
                crate::text::bytes(MOST_MEMORY)
            ),
        }
    }
    bail!("the template runs past the limit of {MOST_SECONDS} seconds")
}

fn evaluate(source: &str, context: &Map<String, Json>) -> Result<String> {
    let mut out = Capped(Vec::new());
    let mut run = || -> Result<(), Error> {
        let mut env = Environment::new();
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        env.set_fuel(Some(MOST_STEPS));
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        env.add_filter("tojson", super::tojson::tojson);
        env.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        env.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
        });
        env.template_from_str(source)?.render_captured_to(Serde(context), &mut out).map(drop)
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

pub fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
