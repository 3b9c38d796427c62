#include "csrc/plan/source.h"

#include <string_view>
#include <utility>

#include "embedded_kernels.h"

namespace jmo {
namespace {

using std::string;

std::vector<std::pair<const char*, bool>> flags(const KernelSpec& k) {
  return {{"resident", k.resident}, {"ragged", k.ragged},   {"nested", k.nested},
          {"masked", k.masked},     {"scaled", k.scaled},   {"limited", k.limited},
          {"stashes", k.stashes},   {"resumes", k.resumes}, {"suspends", k.suspends},
          {"fused", k.fused}};
}

string traversal(const KernelSpec& k) {
  if (k.bins) return "Cutoff";
  if (info(k.op).reduces()) return "Reduce";
  if (info(k.op).family == Family::kFill) return "Fill";
  return k.resumes || k.suspends ? "Split" : "Whole";
}

string walk(const KernelSpec& k) { return k.rows ? "Rows" : "Columns"; }

string specialisation(const KernelSpec& k) {
  const OpInfo& op = info(k.op);
  string text = "namespace jmo {\nstruct Config {\n";
  const auto type = [&](const string& name, std::string_view value) {
    text += "  using " + name + " = " + string(value) + ";\n";
  };
  const auto number = [&](const string& name, uint32_t value) {
    text += "  static constant constexpr int " + name + " = " + std::to_string(value) + ";\n";
  };
  const auto flag = [&](const string& name, bool value) {
    text += "  static constant constexpr bool " + name + (value ? " = true;\n" : " = false;\n");
  };
  type("Input", info(k.input).msl);
  type("Output", info(k.output).msl);
  type("Index", info(k.index).msl);
  type("Ordinal", k.wide_ordinals ? "ulong" : "uint");
  number("inputs", op.inputs);
  number("fields", op.fields);
  number("bins", k.bins);
  number("threads", k.threads);
  number("lanes", k.lanes);
  number("width", k.width);
  number("frame", k.frame);
  number("fold", k.fold);
  number("depth", k.depth);
  number("state_bytes", k.state_bytes);
  number("scratch_bytes", k.scratch_bytes);
  flag("yields_best_values", op.yields == Yields::kSame);
  for (const auto& [name, value] : flags(k)) flag(name, value);
  const string op_argument = k.bins ? "" : ", " + string(op.msl) + "<Config>";
  return text + "};\nusing Kernel = " + traversal(k) + "<" + walk(k) + "<Config>" + op_argument +
         ">;\n}  // namespace jmo\n";
}

}  // namespace

string kernel_name(const KernelSpec& k) {
  string name = string(info(k.op).name) + "_" + traversal(k) + walk(k);
  name.append("_").append(info(k.input).name).append("_").append(info(k.output).name);
  if (info(k.op).indexed) name.append("_").append(info(k.index).name);
  name += "_t" + std::to_string(k.threads) + "_l" + std::to_string(k.lanes) + "_w" +
          std::to_string(k.width) + "_d" + std::to_string(k.depth);
  if (k.frame != k.width) name += "_f" + std::to_string(k.frame);
  if (k.fold > 1) name += "_x" + std::to_string(k.fold);
  if (k.wide_ordinals) name += "_wide";
  for (const auto& [flag, value] : flags(k)) {
    if (value) name.append("_").append(flag);
  }
  return name;
}

string kernel_source(const KernelSpec& k, Gpu gpu) {
  const string body = embedded::kLibrary + specialisation(k);
  const string name = kernel_name(k) + "\n";
  if (gpu == Gpu::kApple) {
    return embedded::kMetalPrelude + body + "#define KERNEL_NAME " + name + embedded::kMetalEntry;
  }
  return embedded::kCudaPrelude + body + "#define KERNEL_NAME msl_entry\n" +
         "#define CUDA_KERNEL_NAME " + name + embedded::kCudaEntry;
}

}  // namespace jmo
