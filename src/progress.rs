//! Shows how far a long job has come: as a bar on a terminal, and elsewhere as a line now and then.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use tpgate_base::{sync::lock, text};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left: {msg}");
        let bar = ProgressBar::new(0).with_style(style.expect("a fixed template"));
        Self { bar, last_line: Mutex::new(Instant::now()) }
    }

    pub fn show(&self, what: &str, done: usize, steps: usize) {
        if done == 0 {
            self.bar.reset();
        }
        self.bar.set_length(steps as u64);
        self.bar.set_position(done as u64);
        self.bar.set_message(what.to_owned());
        let mut last_line = lock(&self.last_line);
        if self.bar.is_hidden() && last_line.elapsed() >= LINE_INTERVAL {
            text::print_error(&format!("{what}, after {done} of {steps} steps"));
            *last_line = Instant::now();
        }
    }
}
