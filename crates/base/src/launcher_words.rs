//! Quotes a job's command for the shell, without the values that its launcher's arguments give to
//! variables. The shell that runs the command takes those from its own environment.

use std::path::Path;

use crate::text::shell_word;

const PASSED_ON: &str = "--launcher-arg=";

/// Whether the value of a variable may be stored.
type IsRecorded = fn(&str, &str) -> bool;

fn is_name(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphabetic() || c == '_';
    text.starts_with(is_letter) && text.chars().all(|c| is_letter(c) || c.is_ascii_digit())
}

fn assignment(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').filter(|(name, _)| is_name(name))
}

/// Quotes a part of a word, which may be empty.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=,".contains(c));
    if is_plain { text.to_owned() } else { shell_word(text) }
}

/// Quotes one of the launcher's words, unless it holds no value to leave out. `before` is its
/// previous word.
fn without_values(word: &str, before: &str, is_recorded: IsRecorded) -> Option<String> {
    let flag = match word.split_once('=') {
        Some((flag, _)) if flag.starts_with("-x") && flag.len() > 2 => "-x",
        Some((flag, _)) if flag.starts_with('-') => &word[..=flag.len()],
        _ => "",
    };
    // Slurm's `--export` and Open MPI's `mca_base_env_list` take several variables in one word.
    let is_list = [flag, before].iter().any(|it| it.contains("export") || it.contains("env_list"));
    let separators: &[char] = if is_list { &[',', ';'] } else { &[' '] };
    let (mut kept, mut is_in_value, mut has_value) = (quoted(flag), false, false);
    for piece in word[flag.len()..].split_inclusive(separators) {
        let (text, end) = piece.split_at(piece.trim_end_matches(separators).len());
        match assignment(text) {
            // Only in a list can the end of a value be told.
            _ if has_value && !is_list => break,
            Some((name, value)) if !is_recorded(name, value) => {
                kept += &format!("{name}=\"${name}\"{}", quoted(if is_list { end } else { "" }));
                (is_in_value, has_value) = (true, true);
            }
            None if is_in_value => {}
            _ => (kept, is_in_value) = (kept + &quoted(piece), false),
        }
    }
    has_value.then_some(kept)
}

/// `words` start `tpgate` through `mpirun` or `srun`, or are those of `tpgate-launch`.
pub fn quote(words: &[String], tpgate: &Path, is_recorded: IsRecorded) -> Vec<String> {
    let file_name = |word: &str| word.rsplit('/').next().unwrap_or_default().to_owned();
    let is_ours = |word: &str| {
        let name = file_name(word);
        name == "tpgate-launch" || name == file_name(&tpgate.to_string_lossy())
    };
    // The launcher's words so far, and whether tpgate's own have begun.
    let (mut earlier, mut is_tpgates) = (vec!["", ""], false);
    let mut all = Vec::new();
    for whole in words {
        let passed_on = whole.strip_prefix(PASSED_ON);
        is_tpgates = (is_tpgates && whole != ":") || (is_ours(whole) && !whole.contains('='));
        let Some(word) = passed_on.or((!is_tpgates).then_some(whole)) else {
            all.push(shell_word(whole));
            continue;
        };
        let [flag, before] = [2, 1].map(|back| earlier[earlier.len() - back]);
        // MPICH takes a variable's name and its value as two words.
        let is_value = ["env", "genv"].contains(&flag.trim_start_matches('-'))
            && flag.starts_with('-')
            && is_name(before);
        let kept = match is_value {
            true => (!is_recorded(before, word)).then(|| format!("\"${before}\"")),
            false => without_values(word, before, is_recorded),
        };
        let prefix = passed_on.map_or("", |_| PASSED_ON);
        all.push(kept.map_or_else(|| shell_word(whole), |kept| format!("{prefix}{kept}")));
        earlier.push(word);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(line: &str) -> String {
        let words = shlex::split(line).unwrap();
        quote(&words, Path::new("/bin/tpgate"), |name, _| name.starts_with("NCCL_")).join(" ")
    }

    #[test]
    fn a_value_is_left_to_the_shell_in_every_form_that_a_launcher_takes() {
        for (given, kept) in [
            ("-x A=hush", r#"-x A="$A""#),
            ("-xA=hush", r#"-xA="$A""#),
            ("--env=A=hush", r#"--env=A="$A""#),
            ("-x 'A=hush hush B=hush'", r#"-x A="$A""#),
            ("-genv A hush -genv NCCL_A 1", r#"-genv A "$A" -genv NCCL_A 1"#),
            ("-genv A=hush -n 2", r#"-genv A="$A" -n 2"#),
            ("--export=ALL,A=hush,hush,NCCL_A=1,B=hush", r#"--export=ALL,A="$A",NCCL_A=1,B="$B""#),
            (
                "--mca mca_base_env_list 'A=hush;B=hush'",
                r#"--mca mca_base_env_list A="$A"';'B="$B""#,
            ),
            ("env a=hush", r#"env a="$a""#),
        ] {
            assert_eq!(stored(&format!("mpirun {given} tpgate")), format!("mpirun {kept} tpgate"));
            let words =
                shlex::split(given).unwrap().into_iter().map(|it| format!("{PASSED_ON}{it}"));
            let line =
                crate::text::shell_line(["tpgate-launch".to_owned()].into_iter().chain(words));
            assert!(!stored(&line).contains("hush"), "{line}");
        }
    }

    #[test]
    fn the_arguments_of_tpgate_itself_are_kept() {
        let line = "mpirun --map-by node:PE=4 ./tpgate --prompt A=1 : -x B=hush tpgate --case C=1";
        let kept = r#"mpirun --map-by 'node:PE=4' ./tpgate --prompt 'A=1' : -x B="$B" tpgate --case 'C=1'"#;
        assert_eq!(stored(line), kept);
    }
}
