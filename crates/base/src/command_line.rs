//! Shell completions, help and usage errors, for both `tpgate` and `tpgate-launch`.

use crate::{exit::Exit, launch, text};

pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> Exit {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    text::print(&String::from_utf8_lossy(&script));
    Exit::Passed
}

/// Prints help or a usage error. Of the ranks that have the same arguments, only the first prints.
pub fn usage(error: &clap::Error) -> Exit {
    let message = error.to_string().lines().map(text::printable).collect::<Vec<_>>().join("\n");
    match (launch::launched().is_none_or(|own| own.is_first_of_its_command()), error.use_stderr()) {
        (true, true) => text::print_error(&message),
        (true, false) => drop(error.print()),
        (false, _) => launch::wait_for_rank_0_to_print(),
    }
    if error.use_stderr() { Exit::Refused } else { Exit::Passed }
}
