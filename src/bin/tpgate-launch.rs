fn main() -> std::process::ExitCode {
    tpgate::launch()
}
