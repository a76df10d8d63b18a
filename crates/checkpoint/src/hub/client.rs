//! The two requests that tpgate makes of the hub: what a file is, and its bytes.

use std::{
    fs::{self, File},
    io::{Read, Write},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tpgate_base::{refusal::RefusalKind, text};
use tpgate_http::{header, origin, redirect, retry_after};
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::{Response, StatusCode, Uri},
    typestate::WithoutBody,
};

use super::{home, is_name, is_true, path_variable, variable, verify};

/// How often a request is tried while it gets nowhere.
const ATTEMPTS: u32 = 3;
/// How often it is tried if the server says each time how long to wait.
const PATIENT_ATTEMPTS: u32 = 6;
/// A server that asks for a longer wait is not tried again. The hub counts over five minutes.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// A redirect to one of these, or to the place that it comes from, stays within the hub.
const HUB_ORIGINS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];
const MAX_REDIRECTS: usize = 8;
/// Without a terminal there is no progress bar, and downloads of this size get one line.
const ANNOUNCED_BYTES: u64 = 50 << 20;
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    tpgate_http::agent()
        // Large files are redirected to a storage service, which must not be given the token.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_per_read(Some(timeout("HF_HUB_DOWNLOAD_TIMEOUT", 30)))
        .build()
        .new_agent()
});

pub struct Client {
    /// The URL of the model.
    url: String,
    token: Option<String>,
    /// Whether a request has timed out. Each further file would only cost the same wait again.
    silent: AtomicBool,
    /// Whether any request has had an answer, even an error.
    answered: AtomicBool,
}

pub enum Metadata {
    File(RemoteFile),
    Absent { commit: Option<String> },
}

pub struct RemoteFile {
    pub commit: String,
    pub etag: String,
    size: Option<u64>,
}

/// The timeout that one of the variables of Python's client sets.
fn timeout(name: &str, usual_seconds: u64) -> Duration {
    let given = variable(name).and_then(|text| tpgate_base::duration::parse(&text));
    given.unwrap_or(Duration::from_secs(usual_seconds))
}

/// Where a redirect leads, if that is within the hub. The storage service is not, and the headers
/// that describe a file there are on the redirect itself.
fn redirect_within_hub(from: &Uri, response: &Response<Body>) -> Option<Uri> {
    let to = redirect(from, response).filter(|_| header(response, "x-linked-etag").is_none())?;
    let hubs = HUB_ORIGINS.map(Uri::from_static);
    hubs.iter().chain([from]).any(|hub| origin(hub) == origin(&to)).then_some(to)
}

fn unexpected(status: StatusCode) -> anyhow::Error {
    let advice = match status {
        StatusCode::UNAUTHORIZED => "; log in with `hf auth login`, or set HF_TOKEN",
        _ => "",
    };
    unavailable(format!("it answered {status}{advice}"))
}

fn token() -> Option<String> {
    if is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return None;
    }
    let paths = path_variable("HF_TOKEN_PATH").into_iter().chain([home().join("token")]);
    let stored = paths.filter_map(|path| fs::read_to_string(path).ok());
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    let mut tokens = given.into_iter().chain(stored).map(|it| it.trim().to_owned());
    tokens.find(|token| !token.is_empty())
}

fn unavailable(why: impl std::fmt::Display) -> anyhow::Error {
    RefusalKind::ModelUnavailable.because(why).into()
}

impl Client {
    pub fn new(id: &str) -> Self {
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let url = format!("{}/{id}", endpoint.trim_end_matches('/'));
        Self { url, token: token(), silent: false.into(), answered: false.into() }
    }

    pub fn has_answered(&self) -> bool {
        self.answered.load(Relaxed)
    }

    fn url_of(&self, revision: &str, name: &str) -> String {
        let encode = |segment| utf8_percent_encode(segment, SEGMENT).to_string();
        let path: Vec<String> = name.split('/').map(encode).collect();
        format!("{}/resolve/{}/{}", self.url, encode(revision), path.join("/"))
    }

    /// Sends a request with the token, and again if the network or the server fails.
    /// `may_wait` is whether to wait for as long as a busy server asks.
    fn send(
        &self,
        may_wait: bool,
        request: impl Fn() -> RequestBuilder<WithoutBody>,
    ) -> Result<Response<Body>> {
        ensure!(!self.silent.load(Relaxed), unavailable("it does not answer"));
        let mut attempt = 1;
        loop {
            let response = match &self.token {
                Some(token) => request().header("authorization", format!("Bearer {token}")).call(),
                None => request().call(),
            };
            let backoff = Duration::from_millis(200) * attempt;
            let is_busy = |status: StatusCode| {
                let later = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS];
                status.is_server_error() || later.contains(&status)
            };
            let asked = response.as_ref().ok().and_then(retry_after);
            let attempts = asked.map_or(ATTEMPTS, |_| if may_wait { PATIENT_ATTEMPTS } else { 1 });
            let wait = match &response {
                Ok(answer) => {
                    self.answered.store(true, Relaxed);
                    is_busy(answer.status()).then(|| asked.unwrap_or(backoff))
                }
                Err(ureq::Error::Timeout(_)) => {
                    self.silent.store(true, Relaxed);
                    None
                }
                Err(_) => Some(backoff),
            };
            let Some(wait) = wait.filter(|&wait| attempt < attempts && wait <= MAX_RETRY_AFTER)
            else {
                return response.map_err(unavailable);
            };
            if asked.is_some() {
                text::print_error(&format!("the hub asks for a wait of {} s", wait.as_secs()));
            }
            thread::sleep(wait);
            attempt += 1;
        }
    }

    pub fn metadata(&self, revision: &str, name: &str, may_wait: bool) -> Result<Metadata> {
        let mut url: Uri = self.url_of(revision, name).parse().context("HF_ENDPOINT")?;
        for _ in 0..MAX_REDIRECTS {
            let limit = Some(timeout("HF_HUB_ETAG_TIMEOUT", 10));
            let head =
                || AGENT.head(&url).config().max_redirects(0).timeout_per_read(limit).build();
            let response = self.send(may_wait, head)?;
            match redirect_within_hub(&url, &response) {
                Some(to) => url = to,
                None => return Metadata::of(&response),
            }
        }
        bail!("it redirected more than {MAX_REDIRECTS} times")
    }

    /// Completes `draft` and checks its hash. Wrong bytes are discarded, and fetched once more.
    pub fn download(&self, file: &RemoteFile, name: &str, draft: &mut File) -> Result<()> {
        for _ in 0..2 {
            self.complete(file, name, draft)?;
            if verify::matches(draft, &file.etag)? {
                return Ok(());
            }
            draft.set_len(0)?;
        }
        Err(unavailable("what it sent does not have the hash in its ETag"))
    }

    /// Appends to `draft` the part of the file that it does not have yet.
    fn complete(&self, file: &RemoteFile, name: &str, draft: &mut File) -> Result<()> {
        let length = |draft: &File| draft.metadata().map(|facts| facts.len());
        if file.size.is_none_or(|size| length(draft).is_ok_and(|held| held > size)) {
            draft.set_len(0)?;
        }
        let (url, bar) = (self.url_of(&file.commit, name), progress_bar(name, file.size));
        let (mut furthest, mut failures) = (length(draft)?, 0);
        while Some(length(draft)?) != file.size {
            let broken = self.append(&url, draft, &bar)?;
            let held = length(draft)?;
            let why = match (broken, file.size) {
                (Some(error), _) => error,
                // A whole answer of the wrong length is not the start of this file.
                (None, Some(size)) if held != size => {
                    draft.set_len(0)?;
                    anyhow!("it sent {held} bytes in place of {size}")
                }
                (None, _) => break,
            };
            failures = if held > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(held);
            if failures == ATTEMPTS {
                return Err(unavailable(why));
            }
        }
        bar.finish_and_clear();
        Ok(())
    }

    /// Makes one request for the rest of a file. If the transfer breaks off, it gives the reason.
    fn append(
        &self,
        url: &str,
        draft: &mut File,
        bar: &ProgressBar,
    ) -> Result<Option<anyhow::Error>> {
        let held = draft.metadata()?.len();
        let response = self.send(true, || match held {
            0 => AGENT.get(url),
            _ => AGENT.get(url).header("range", format!("bytes={held}-")),
        })?;
        let start = format!("bytes {held}-");
        let continues = header(&response, "content-range").is_some_and(|it| it.starts_with(&start));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if continues => {}
            // A server may ignore the range and send the whole file.
            StatusCode::OK => draft.set_len(0)?,
            status => return Err(unexpected(status)),
        }
        bar.set_position(draft.metadata()?.len());
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(count) => count,
                Err(error) => return Ok(Some(error.into())),
            };
            draft.write_all(&buffer[..count]).context("cannot write to the hub cache")?;
            bar.inc(count as u64);
        }
    }
}

impl Metadata {
    fn of(response: &Response<Body>) -> Result<Self> {
        // Both of these become file names in the cache.
        let name = |text: &str| is_name(text).then(|| text.to_owned());
        let commit = header(response, "x-repo-commit").and_then(name);
        let etag = header(response, "x-linked-etag").or(header(response, "etag"));
        let etag = etag.and_then(|etag| name(etag.trim_start_matches("W/").trim_matches('"')));

        let status = response.status();
        if status == StatusCode::NOT_FOUND {
            return Ok(Self::Absent { commit });
        }
        ensure!(status.is_success() || status.is_redirection(), unexpected(status));
        let own_length = header(response, "content-length").filter(|_| status.is_success());
        Ok(Self::File(RemoteFile {
            commit: commit.context("its answer has no usable X-Repo-Commit header")?,
            etag: etag.context("its answer has no usable ETag header")?,
            size: header(response, "x-linked-size").or(own_length).and_then(|it| it.parse().ok()),
        }))
    }
}

/// The bar is drawn only on a terminal.
fn progress_bar(name: &str, size: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = size
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.expect("a fixed template"))
        .with_message(text::printable(name));
    if let Some(size) = size.filter(|&size| bar.is_hidden() && size > ANNOUNCED_BYTES) {
        let size = text::bytes(size as usize);
        text::print_error(&format!("downloading {} ({size})", bar.message()));
    }
    bar
}
