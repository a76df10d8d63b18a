//! Passes on the output of `mpirun`. Given a closed pipe itself, it would die and end the job.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::Child,
    thread::{self, JoinHandle},
};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 16;

/// Copies whole lines, so that the verdict is never printed inside one. It reads to the end even if
/// nothing can be written.
pub fn copy_lines(from: impl Read, mut to: impl Write, see: impl Fn(&str)) {
    let (mut from, mut line) = (BufReader::new(from), Vec::new());
    while from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        let _ = to.write_all(&line).and_then(|()| to.flush());
        see(&String::from_utf8_lossy(&line));
        line.clear();
    }
}

/// Starts a thread for each of the child's pipes. It ends when the job has closed that pipe.
/// `see_error` is shown each line of stderr.
pub fn start(child: &mut Child, see_error: impl Fn(&str) + Send + 'static) -> Vec<JoinHandle<()>> {
    let out =
        child.stdout.take().map(|pipe| thread::spawn(|| copy_lines(pipe, io::stdout(), |_| ())));
    let err =
        child.stderr.take().map(|pipe| thread::spawn(|| copy_lines(pipe, io::stderr(), see_error)));
    out.into_iter().chain(err).collect()
}
