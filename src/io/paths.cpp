#include "io/paths.h"

#include <algorithm>
#include <cstdlib>

#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

}  // namespace

std::string join_path(std::string_view folder, std::string_view name) {
  if (folder.empty() || folder == ".") return std::string(name);
  folder = without_trailing_slashes(folder);
  return text("{}{}{}", folder, folder == "/" ? "" : "/", name);
}

std::string with_home(std::string_view path) {
  const char* home = path == "~" || path.starts_with("~/") ? std::getenv("HOME") : nullptr;
  return home ? text("{}{}", home, path.substr(1)) : std::string(path);
}

std::string folder_of(std::string_view path) {
  path = without_trailing_slashes(path);
  const std::size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, std::max<std::size_t>(slash, 1)));
}

std::string base_name(std::string_view path) {
  path = without_trailing_slashes(path);
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string extension_of(std::string_view path) {
  const std::string name = base_name(path);
  const std::size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : lower(name.substr(dot));
}

std::string without_suffix(std::string_view path, std::string_view suffix) {
  if (path.ends_with(suffix)) path.remove_suffix(suffix.size());
  return std::string(path);
}

std::string without_dots(std::string_view path) {
  if (is_url(path)) return std::string(path);
  std::string plain = path.starts_with('/') ? "/" : ".";
  for (const std::string_view component : split(path, '/')) {
    if (!component.empty() && component != ".") plain = join_path(plain, component);
  }
  return plain;
}

bool is_url(std::string_view path) {
  const std::size_t scheme_end =
      path.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
  // fsspec's chains, such as "simplecache::s3://bucket/model.pt".
  if (scheme_end > 0 && scheme_end < path.size() && path.substr(scheme_end).starts_with("::"))
    return contains(path, "://");
  return scheme_end > 0 && scheme_end < path.size() && path.substr(scheme_end).starts_with("://");
}

std::string without_credentials(std::string_view message) {
  static const Pattern kSecret(R"(://[^\s/:]*:([^\s@]*[^\s@\d/][^\s@]*|\d+)@|://[^\s?]*\?([^\s=]*=[^\s"]*))");
  std::string shown;
  std::size_t done = 0;
  for (const Pattern::Groups& found :
       contains(message, "://") ? kSecret.find_all(message) : std::vector<Pattern::Groups>()) {
    const std::string_view secret = found.size() > 2 && !found[2].empty() ? found[2] : found[1];
    const std::size_t start = secret.data() - message.data();
    shown.append(message.substr(done, start - done)) += "***";
    done = start + secret.size();
  }
  return shown.append(message.substr(done));
}

std::string path_inside(std::string_view folder, std::string_view relative) {
  const auto parts = split(relative, '/');
  if (relative.empty() || relative.starts_with('/') || contains(relative, "://") ||
      relative.find('\0') != std::string_view::npos || std::ranges::count(parts, "..") > 0) {
    fail("it names the file {}, which lies outside its own folder", quote(relative));
  }
  return join_path(folder, relative);
}

}  // namespace tensorkeep
