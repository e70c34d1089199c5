// Reads PyTorch's files, and says what a file is when it is not the kind that was asked for.
#include <ATen/EmptyTensor.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "library/plain_pickle.h"
#include "library/torch_glow.h"
#include "torch_glow/ir/error.h"

namespace torch_glow {
namespace {

namespace fs = std::filesystem;
using caffe2::serialize::PyTorchStreamReader;

void refuse_if(bool is_wrong, const std::string& cause) {
  if (is_wrong) throw std::runtime_error(cause);
}

void expect_zip(const fs::path& file) {
  std::error_code error;
  const fs::file_status status = fs::status(file, error);
  refuse_if(static_cast<bool>(error), error.message());
  refuse_if(fs::is_directory(status), "it is a directory");
  refuse_if(!fs::is_regular_file(status), "it is a pipe or a device, and not a regular file");
  std::ifstream in(file, std::ios::binary);
  refuse_if(!in, std::generic_category().message(errno));
  std::string head(32, '\0');
  in.read(head.data(), std::ssize(head));
  refuse_if(in.gcount() == 0, "it is empty");
  // That format opens with a pickled magic number.
  refuse_if(head.starts_with('\x80') && head.find("\x6c\xfc\x9c\x46") != std::string::npos,
            "it is in PyTorch's old non-zip format, which only Python reads. Load it there, and "
            "save it again without _use_new_zipfile_serialization=False");
  refuse_if(head.starts_with('\x80'), "it is a Python pickle, and not a PyTorch archive");
  refuse_if(head.starts_with("version https://git-lfs"),
            "it is a Git LFS pointer. Run `git lfs pull`");
  refuse_if(!head.starts_with("PK"), "it is not a PyTorch archive, which is a zip file");
}

std::unique_ptr<PyTorchStreamReader> open_archive(const fs::path& file) {
  expect_zip(file);
  std::unique_ptr<PyTorchStreamReader> archive;
  try {
    archive = std::make_unique<PyTorchStreamReader>(file.string());
  } catch (const c10::Error& error) {
    refuse_if(error.msg().find("central directory") != std::string::npos,
              "it is truncated or damaged: the zip archive's index is missing");
    throw std::runtime_error(glow::text("it is a zip file, but not an archive that PyTorch reads (",
                                        error.what_without_backtrace(), ')'));
  }
  refuse_if(archive->hasRecord("archive_format"),
            "it is a .pt2 archive from torch.export, which needs Python. There, lower the program "
            "with torch_glow.lower, and save that with torch.jit.save");
  return archive;
}

bool is_script(PyTorchStreamReader& archive) { return archive.hasRecord("constants.pkl"); }

// Gives any failure the file's name.
template <typename Read>
auto reading(const fs::path& file, const Read& read) {
  std::string cause;
  try {
    return read(*open_archive(file));
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    cause = error.what();
  }
  throw std::runtime_error(glow::text("Cannot load '", file.string(), "': ", cause));
}

// LibTorch's reader believes the sizes that the pickle gives.
void expect_elements(const c10::IValue& value, const std::map<const void*, size_t>& records) {
  value.visit([&](const c10::IValue& item) {
    if (!item.isTensor() || !item.toTensor().has_storage()) return false;
    const at::Tensor& tensor = item.toTensor();
    const auto record = records.find(tensor.storage().data());
    refuse_if(record != records.end() && at::detail::computeStorageNbytes(
                                             tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset()) > record->second,
              "it is damaged: a tensor is larger than its data");
    return false;
  });
}

c10::IValue unpickle(PyTorchStreamReader& archive, std::optional<c10::Device> device) {
  const auto [bytes, size] = archive.getRecord("data.pkl");
  std::istringstream pickle(plain_pickle({static_cast<const char*>(bytes.get()), size}));
  const auto read_bytes = [&](char* into, size_t count) -> size_t {
    return pickle.read(into, static_cast<std::streamsize>(count)).gcount();
  };
  const auto refuse_class = [](const c10::QualifiedName& name) -> c10::StrongTypePtr {
    throw std::runtime_error("it holds a " + name.qualifiedName() +
                             ", which needs Python. Save only tensors, numbers and strings, in "
                             "tuples, lists and dicts");
  };
  std::map<const void*, size_t> records;
  const auto read_record = [&](const std::string& name) {
    auto [data, length] = archive.getRecord("data/" + name);
    records[data.get()] = length;
    return std::move(data);
  };
  torch::jit::Unpickler unpickler(read_bytes, refuse_class, nullptr, read_record, device);
  unpickler.set_version(archive.version());
  c10::IValue value = unpickler.parse_ivalue();
  expect_elements(value, records);
  return value;
}

}  // namespace

torch::jit::Module load(const fs::path& file, std::optional<c10::Device> device) {
  return reading(file, [&](PyTorchStreamReader& archive) {
    refuse_if(!is_script(archive),
              "torch.save wrote it, so it holds a state dict or other values, and no model that "
              "runs without Python. Lower, trace or script the model, and use torch.jit.save");
    return torch::jit::load(file.string(), device);
  });
}

c10::IValue load_values(const fs::path& file, std::optional<c10::Device> device) {
  return reading(file, [&](PyTorchStreamReader& archive) {
    refuse_if(is_script(archive), "it is a model from torch.jit.save, not values from torch.save");
    return unpickle(archive, device);
  });
}

}  // namespace torch_glow
