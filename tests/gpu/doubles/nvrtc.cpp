// The double of NVRTC. It compiles the given source for the host, by running gpu_doubles.py. The
// "cubin" is the path of the resulting library.
#include <nvrtc.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <set>

#include "fake_gpu.h"

struct _nvrtcProgram {
  std::string source, library;
};

static const int ARCHITECTURES[] = {75, 80, 86, 89, 90};

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = fake::setting("DOUBLE_TOOLKIT", 13), *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  return *count = std::size(ARCHITECTURES), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* all) {
  return std::copy(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), all), NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  return *program = new _nvrtcProgram{source, ""}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  REQUIRE(std::set<std::string>(options, options + count).count("--fmad=false"),
          "the host's build fuses nothing, so it stands only for --fmad=false");
  // A test can plant a bug in the source, to see that it would be found.
  if (const char* right = getenv("DOUBLE_REPLACE")) {
    size_t at = program->source.find(right);
    REQUIRE(at != std::string::npos, "the source has no `%s`", right);
    program->source.replace(at, strlen(right), getenv("DOUBLE_WITH"));
  }
  if (!fake::setting("DOUBLE_CHECKED", 1)) program->source.insert(0, "// unchecked\n");
  std::filesystem::path folder = getenv("DOUBLE_FOLDER");
  program->library = folder / (std::to_string(std::hash<std::string>()(program->source)) + ".so");
  if (std::filesystem::exists(program->library)) return NVRTC_SUCCESS;
  setenv("DOUBLE_MODULE", program->library.c_str(), 1);
  FILE* compiler = popen("\"$DOUBLE_PYTHON\" \"$DOUBLE_COMPILER\" \"$DOUBLE_MODULE\"", "w");
  fputs(program->source.c_str(), compiler);
  REQUIRE(pclose(compiler) == 0, "the kernels do not compile for the host");
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  fake::note("compile");
  return *size = program->library.size() + 1, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return strcpy(image, program->library.c_str()), NVRTC_SUCCESS;
}

// The double neither makes PTX nor fails with a log.
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }
