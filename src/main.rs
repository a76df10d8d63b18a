fn main() -> std::process::ExitCode {
    tpgate::main()
}
