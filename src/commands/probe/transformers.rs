//! Gets the reference from transformers, for a family that tpgate does not implement.

use std::{
    io::{BufRead, BufReader, Read, Write},
    ops::Range,
    process::{Child, ChildStdout, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tpgate_base::{ids::TokenId, text};
use tpgate_checker::endpoint::{OutsideModel, Rounded};
use tpgate_numerics::precision::Precision;

use crate::python::Python;

#[derive(Default, Deserialize)]
pub struct Described {
    /// That of transformers.
    pub version: String,
    pub vocab_size: usize,
    pub context: Option<usize>,
    /// The type that the weights are stored in.
    pub precision: Precision,
    /// Whether the checkpoint has an engine quantise its activations or its cache.
    pub quantizes: bool,
    has_experts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Described(Described),
    /// This many f32 follow.
    Values(usize),
    Error(String),
}

/// A running `serve_logits.py`.
pub struct Transformers {
    pub described: Described,
    child: Child,
    replies: BufReader<ChildStdout>,
    python: Python,
}

impl Transformers {
    pub fn start(model: &str, own_code: bool, may_use_gpu: bool) -> Result<Self> {
        let python = Python::new()?;
        let mut command = python.command("serve_logits.py");
        // The checkpoint's own code must not find the server's key.
        command.env_remove("TPGATE_API_KEY").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| python.cannot_start())?;
        let replies = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut own = Self { described: Described::default(), child, replies, python };
        own.ask(&json!({"model": model, "own_code": own_code, "may_use_gpu": may_use_gpu}));
        let Reply::Described(described) = own.reply()? else { bail!("no description came") };
        own.described = described;
        Ok(own)
    }

    /// If the script has ended, the next reply says so.
    fn ask(&mut self, request: &Value) {
        let line = format!("{request}\n");
        let _ = self.child.stdin.as_mut().map(|it| it.write_all(line.as_bytes()));
    }

    fn reply(&mut self) -> Result<Reply> {
        let mut line = String::new();
        if self.replies.read_line(&mut line)? == 0 {
            bail!("{:?} ended with {}", self.python.program, self.child.wait()?);
        }
        match serde_json::from_str(&line).context("PYTHON must be a Python")? {
            Reply::Error(why) => bail!("transformers: {}", text::printable(&why)),
            reply => Ok(reply),
        }
    }

    /// Passes on the values of the next reply, in rows of this width. Returns how many there were.
    fn rows(&mut self, width: usize, each: &mut dyn FnMut(&[f32])) -> Result<usize> {
        let Reply::Values(count) = self.reply()? else { bail!("no logits came") };
        ensure!(count % width == 0, "transformers gave {count} logits, for rows of {width}");
        let mut row = vec![0f32; width];
        for _ in 0..count / width {
            self.replies.read_exact(bytemuck::cast_slice_mut(&mut row))?;
            each(&row);
        }
        Ok(count / width)
    }
}

impl OutsideModel for Transformers {
    fn stored_as(&self) -> Precision {
        self.described.precision
    }

    fn has_experts(&self) -> bool {
        self.described.has_experts
    }

    fn logits(
        &mut self,
        (rounded, precision): (Rounded, Precision),
        tokens: &[TokenId],
        first: usize,
        each: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        let precision = precision.to_string();
        self.ask(
            &json!({"rounded": rounded, "precision": precision, "tokens": tokens, "first": first}),
        );
        let mut done = first;
        while done < tokens.len() {
            done += self.rows(self.described.vocab_size, each)?;
        }
        Ok(())
    }

    fn gaps(
        &mut self,
        precision: Precision,
        tokens: &[TokenId],
        wanted: &[(usize, &[TokenId])],
        seeds: Range<u64>,
    ) -> Result<Vec<Vec<f32>>> {
        let (precision, ends) = (precision.to_string(), [seeds.start, seeds.end]);
        self.ask(
            &json!({"precision": precision, "tokens": tokens, "wanted": wanted, "seeds": ends}),
        );
        let (width, mut all) = (wanted.iter().map(|it| it.1.len()).sum(), Vec::new());
        for _ in seeds {
            self.rows(width, &mut |it| all.push(it.to_vec()))?;
        }
        Ok(all)
    }
}

impl Drop for Transformers {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
